import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sgparse import MAX_CHARACTERS, parse
from sgparse.cli import main

COMMAND = [sys.executable, "-m", "sgparse"]
ROOT = Path(__file__).parents[2]
CAPTIONS = ["a black cat sleeps on the sofa", "", "a caf\u00e9\u2028with a red door"]
GRAPHS = [parse(caption).to_dict() for caption in CAPTIONS]


def graphs_in(output):
    return [json.loads(line) for line in output.splitlines()]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("\n".join(CAPTIONS) + "\n", encoding="utf-8")
    return tmp_path


def test_captions_as_arguments(capfd):
    assert main(CAPTIONS) == 0
    out, err = capfd.readouterr()
    assert (graphs_in(out), err) == (GRAPHS, "")


def test_standard_input_is_utf8_whatever_the_locale():
    environment = os.environ | {"LC_ALL": "C", "PYTHONIOENCODING": "ascii"}
    output = subprocess.check_output(COMMAND, input="\n".join(CAPTIONS).encode(), cwd=ROOT, env=environment)
    assert graphs_in(output) == GRAPHS


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_file_to_file(folder, encoding, newline):
    Path("in.txt").write_bytes((newline.join(CAPTIONS) + newline).encode(encoding))
    assert main(["--input", "in.txt", "--output", "out.jsonl"]) == 0
    assert graphs_in(Path("out.jsonl").read_text()) == GRAPHS
    assert sorted(path.name for path in folder.iterdir()) == ["in.txt", "out.jsonl"]


def test_a_line_of_exactly_the_limit_is_one_caption(folder, capfd):
    Path("in.txt").write_bytes(b" " * MAX_CHARACTERS + b"\r\ncat\r\n")
    assert main(["--input", "in.txt"]) == 0
    assert [len(graph["text"]) for graph in graphs_in(capfd.readouterr().out)] == [MAX_CHARACTERS, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a cat\na caf\xe9\n", "in.txt, line 2: not UTF-8"),
        ("a cat".encode("utf-16-le"), "in.txt, line 1: a NUL character"),
        (b"\n" * 20_000 + b"x" * (MAX_CHARACTERS + 1), "in.txt, line 20001: the caption is longer"),
    ],
    ids=["latin-1", "utf-16", "too long, after a batch was written"],
)
def test_bad_input_is_named_and_the_old_output_survives(folder, capfd, content, message):
    Path("in.txt").write_bytes(content)
    Path("out.jsonl").write_text("old")
    assert main(["--input", "in.txt", "--output", "out.jsonl"]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert Path("out.jsonl").read_text() == "old"
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--input", "absent.txt"], "cannot read absent.txt: No such file"),
        (["--input", "."], "cannot read .: Is a directory"),
        (["a cat", "--output", "absent/out.jsonl"], "cannot write absent/out.jsonl: No such file"),
        (["a cat", "--output", "."], "cannot write .: Is a directory"),
        (["a cat", "x" * (MAX_CHARACTERS + 1)], "caption 2: the caption is longer"),
        (["--input", "in.txt", "--output", "./in.txt"], "in.txt is the input file"),
        (["--input", "in.txt", "--output", "link"], "link is the input file"),
    ],
)
def test_bad_arguments(folder, capfd, arguments, message):
    Path("link").symlink_to("in.txt")
    before = Path("in.txt").read_bytes()
    assert main(arguments) == 2
    out, err = capfd.readouterr()
    assert message in err
    assert (out, err.count("\n")) == ("", 1)
    assert Path("in.txt").read_bytes() == before


def test_appending_to_the_input_is_refused(folder):
    with Path("in.txt").open() as source, Path("in.txt").open("a") as sink:
        result = subprocess.run(COMMAND, stdin=source, stdout=sink, stderr=subprocess.PIPE, cwd=ROOT)
    assert result.returncode == 2
    assert b"standard output is the input file" in result.stderr


def test_captions_and_input_together_are_a_usage_error(capfd):
    with pytest.raises(SystemExit, match="2"):
        main(["a cat", "--input", "in.txt"])
    assert "not both" in capfd.readouterr().err


def test_replacing_an_output_keeps_its_link_and_its_permissions(folder):
    Path("out.jsonl").touch(mode=0o600)
    Path("link").symlink_to("out.jsonl")
    assert main(["--input", "in.txt", "--output", "link"]) == 0
    assert graphs_in(Path("out.jsonl").read_text()) == GRAPHS
    assert Path("out.jsonl").stat().st_mode & 0o777 == 0o600


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        result = subprocess.run([*COMMAND, "a cat"], stdout=pipe, stderr=subprocess.PIPE, cwd=ROOT)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_one_line_and_status_1():
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([*COMMAND, "a cat"], stdout=full, stderr=subprocess.PIPE, cwd=ROOT)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert b"No space left" in line
