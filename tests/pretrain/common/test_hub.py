import hashlib
import json
import shutil
from functools import partial

import pytest
from huggingface_hub import constants
from werkzeug import Request, Response
from werkzeug.serving import make_server

from benchmarks.support.jobs import Job
from benchmarks.support.servers import running
from finetune import VqaModel
from pretrain import PretrainingModel
from pretrain.common.errors import InputError
from pretrain.common.hub import is_hub_name, weights_folder
from tests.finetune.vqa.small import small_model
from tests.support import write_questions

_HUB_SETTINGS = ("HUGGINGFACE_CO_URL_TEMPLATE", "ENDPOINT", "HF_HUB_CACHE", "HF_HUB_DISABLE_IMPLICIT_TOKEN")


def commit_of(folder):
    return hashlib.sha1(bytes(folder)).hexdigest()


@pytest.fixture
def published(text_checkpoint):
    return {"lab/bert": text_checkpoint}


@pytest.fixture
def mirror(published, tmp_path, monkeypatch):
    """A hub that serves the files of `published`, and answers 404 to all else. Yields the paths asked for."""
    asked = []

    @Request.application
    def serve(request):
        asked.append(request.path)
        model, _, file = request.path[1:].partition("/resolve/")
        revision, _, name = file.partition("/")
        if model not in published or revision not in ("main", commit_of(published[model])):
            return Response(status=404)
        headers = {"X-Repo-Commit": commit_of(published[model])}
        if not (published[model] / name).exists():
            return Response(status=404, headers={**headers, "X-Error-Code": "EntryNotFound"})
        content = (published[model] / name).read_bytes()
        return Response(content, headers={**headers, "ETag": hashlib.sha256(content).hexdigest()})

    with running(make_server("127.0.0.1", 0, serve, threaded=True)) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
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


def test_our_models_load_by_name(mirror, published, pretrained, shards, vil_pretrain, vil_finetune, tmp_path):
    small_model("updn").save_pretrained(tmp_path / "vqa")
    published |= {"lab/vil": pretrained / "model", "lab/vqa": tmp_path / "vqa"}
    hub, local = (PretrainingModel.from_pretrained(name) for name in ("lab/vil", pretrained / "model"))
    assert hub.match(shards.regions(0), "a star") == local.match(shards.regions(0), "a star")

    search = ["a star", "--shards", shards]
    by_name = vil_pretrain("search", "lab/vil", *search)
    assert by_name.status == 0 and by_name.out == vil_pretrain("search", pretrained / "model", *search).out
    flags = ["--shards", shards, "--questions", write_questions(tmp_path, 2)[0], "--out", tmp_path / "a.json"]
    assert vil_finetune("predict", "lab/vqa", *flags).status == 0
    vil_finetune("predict", "lab/vil", *flags).refused("lab/vil: is a pretraining model")


def test_a_name_follows_a_new_upload_and_outlasts_the_hub(mirror, published, tmp_path, monkeypatch):
    for architecture in ("updn", "mcan"):
        small_model(architecture).save_pretrained(folder := tmp_path / architecture)
        published["lab/vqa"] = folder
        assert VqaModel.from_pretrained("lab/vqa").architecture == architecture
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert VqaModel.from_pretrained("lab/vqa").architecture == "mcan"


def test_an_upload_whose_download_breaks_off_leaves_the_cached_one_in_use(
    mirror, published, tmp_path, monkeypatch
):
    for architecture in ("updn", "mcan"):
        small_model(architecture).save_pretrained(tmp_path / architecture)
    (tmp_path / "mcan/model.safetensors").unlink()
    (tmp_path / "updn/training_images.npz").unlink()  # as older models lack it
    for architecture in ("updn", "mcan"):
        published["lab/vqa"] = tmp_path / architecture
        assert VqaModel.from_pretrained("lab/vqa").architecture == "updn"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert VqaModel.from_pretrained("lab/vqa").architecture == "updn"


def test_a_run_s_export_typed_in_the_wrong_folder_is_not_fetched(mirror, published, pretrained, monkeypatch):
    published["run/model"] = pretrained / "model"
    with pytest.raises(InputError, match=r"no such folder.*hf download run/model"):
        PretrainingModel.from_pretrained("run/model")
    assert not mirror and is_hub_name("lab/model")
    assert not any(is_hub_name(f"{run}/model") for run in ("vqa", "grounding", "cc-sbu", "my_run", "out2"))
    weights_folder("run/model")
    monkeypatch.setattr(constants, "ENDPOINT", "https://huggingface.co")  # only compared, and never asked
    assert is_hub_name("run/model") and not is_hub_name("lab/model")


def _use_hub(settings):
    vars(constants).update(settings)


def test_a_run_starts_from_a_name_and_resumes_without_it(
    mirror, published, pretrained, recipe, shards, tmp_path
):
    published["lab/vil"] = pretrained / "model"
    flags = [
        "train",
        "--recipe",
        recipe,
        "--data.shards",
        shards,
        "--init",
        "lab/vil",
        "--out",
        tmp_path / "run",
    ]
    prepare = partial(_use_hub, {name: getattr(constants, name) for name in _HUB_SETTINGS})
    assert "new: nothing" in Job([*flags, "--train.steps", 1], prepare=prepare).finish().err()
    state = json.loads((tmp_path / "run/checkpoints/step-00000001/state.json").read_text())
    checksum = hashlib.sha256((pretrained / "model/model.safetensors").read_bytes()).hexdigest()
    assert state["origins"] == {"init": {"path": "lab/vil", "sha256": checksum}}

    shutil.rmtree(tmp_path / "cache")
    mirror.clear()
    Job([*flags, "--train.steps", 2], prepare=prepare).finish()
    assert not mirror


def test_another_library_s_model_and_a_mistyped_path_fetch_no_weights(mirror, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="lab/bert: is a model of another library"):
        PretrainingModel.from_pretrained("lab/bert")
    assert {path.rpartition("/")[2] for path in mirror if "lab/bert" in path} == {"config.json"}
    mirror.clear()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    with pytest.raises(InputError, match=r"run/model: no exported model here \(no such folder"):
        PretrainingModel.from_pretrained("run/model")
    assert not mirror
