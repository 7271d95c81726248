import errno
import math

import pytest

from pretrain.common.errors import CommandError, InputError
from pretrain.common.files import atomic_write, locked, require_empty, to_json


def test_a_failed_write_leaves_the_old_content_and_no_draft(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), atomic_write(path) as temporary:
        temporary.write_text("half")
        raise OSError("disk full")
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]


def test_a_folder_that_exists_keeps_the_files_that_others_wrote(tmp_path):
    for text in ("first", "second"):
        with atomic_write(tmp_path / "model") as temporary:
            temporary.mkdir()
            (temporary / "weights").write_text(text)
        if text == "first":
            (tmp_path / "model/.git").mkdir()
    assert sorted(path.name for path in tmp_path.rglob("*")) == [".git", "model", "weights"]
    assert (tmp_path / "model/weights").read_text() == "second"


def test_a_folder_has_one_writer_at_a_time(tmp_path):
    with locked(tmp_path), pytest.raises(InputError, match="another job"), locked(tmp_path):
        pass
    with locked(tmp_path):
        pass


def test_a_full_disk_is_named_with_the_file_and_is_not_bad_input(tmp_path):
    path = tmp_path / "results.json"
    with pytest.raises(CommandError) as raised, atomic_write(path):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert str(raised.value) == f"{path}: could not be written: No space left on device"
    assert raised.value.exit_status == 1


def test_json_holds_null_for_what_is_not_finite():
    value = {"a": [math.nan, 0.1], "b": {"c": -math.inf}, "NaN": "NaN"}
    assert to_json(value) == '{"a": [null, 0.1], "b": {"c": null}, "NaN": "NaN"}'


def test_an_output_folder_may_hold_only_hidden_files(tmp_path):
    with locked(tmp_path):
        require_empty(tmp_path)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match=r"is not empty \(it holds notes.txt\)"):
        require_empty(tmp_path)
