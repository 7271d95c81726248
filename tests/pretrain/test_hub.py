import hashlib

import pytest
from huggingface_hub import constants
from werkzeug import Request, Response

from pretrain.errors import InputError
from pretrain.hub import weights_folder
from tests.servers import _wsgi_server

COMMIT = "c0" * 20


@pytest.fixture
def mirror(text_checkpoint, tmp_path, monkeypatch):
    """A hub that serves the files of `lab/bert`, and answers 404 to all else. Yields the paths asked for."""
    asked = []

    @Request.application
    def serve(request):
        asked.append(request.path)
        folder, _, name = request.path.rpartition("/")
        if folder not in ("/lab/bert/resolve/main", f"/lab/bert/resolve/{COMMIT}"):
            return Response(status=404)
        headers = {"X-Repo-Commit": COMMIT}
        if not (text_checkpoint / name).exists():
            return Response(status=404, headers={**headers, "X-Error-Code": "EntryNotFound"})
        content = (text_checkpoint / name).read_bytes()
        return Response(content, headers={**headers, "ETag": hashlib.sha256(content).hexdigest()})

    with _wsgi_server(serve) as port:
        endpoint = f"http://127.0.0.1:{port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield asked


def test_weights_come_by_name_and_then_from_the_cache_alone(mirror, text_checkpoint):
    folder = weights_folder("lab/bert")
    for name in ("config.json", "model.safetensors"):
        assert (folder / name).read_bytes() == (text_checkpoint / name).read_bytes()
    mirror.clear()
    assert weights_folder("lab/bert") == folder
    assert not mirror


def test_a_download_that_was_cut_short_is_completed(mirror):
    (weights_folder("lab/bert") / "model.safetensors").unlink()
    assert (weights_folder("lab/bert") / "model.safetensors").exists()


@pytest.mark.parametrize("name", ["/no/such/model", "./model", "runs/first/model", "~/model", r"C:\model"])
def test_a_missing_path_is_called_that(mirror, name):
    with pytest.raises(InputError) as refusal:
        weights_folder(name)
    assert str(refusal.value) == f"{name}: No such file or folder"
    assert not mirror


def test_a_name_that_could_be_either_is_refused_as_both(mirror):
    with pytest.raises(InputError, match=r"runs/model: No such folder, and .* model hub"):
        weights_folder("runs/model")
