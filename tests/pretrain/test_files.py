import pytest

from pretrain.errors import InputError
from pretrain.files import locked, published


def test_a_failed_write_leaves_the_old_content_and_no_draft(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), published(path) as draft:
        draft.write_text("half")
        raise OSError("disk full")
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]


def test_a_folder_is_replaced_whole(tmp_path):
    for name in ("first", "second"):
        with published(tmp_path / "model") as draft:
            draft.mkdir()
            (draft / name).touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "second"]


def test_a_folder_has_one_writer_at_a_time(tmp_path):
    with locked(tmp_path), pytest.raises(InputError, match="another job"), locked(tmp_path):
        pass
    with locked(tmp_path):
        pass
