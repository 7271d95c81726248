import gzip
import json
import os
import pty
import select
import subprocess
import sys
import termios
from itertools import cycle, islice
from pathlib import Path
from types import SimpleNamespace

import pytest

from sgparse import MAX_CHARACTERS, parse, parse_many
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


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr("sgparse.workers._BATCH_CHARACTERS", 10)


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
        (b"\n" * 20 + b"x" * (MAX_CHARACTERS + 1), "in.txt, line 21: longer than the limit of 10,000"),
    ],
    ids=["latin-1", "utf-16", "too long, after a batch was written"],
)
def test_bad_input_is_named_and_the_old_output_survives(folder, capfd, small_batches, content, message):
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
        (["--input", "\x1b[2J"], "cannot read \\x1b[2J"),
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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a cat", "--input", "in.txt"], "not both"),
        (["--input", "in.txt", "--column", "text"], "--input_format"),
        (["a cat", "--workers", "0"], "at least 1"),
    ],
)
def test_bad_usage(capfd, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capfd.readouterr().err


def test_flags_choose_the_formats_and_suffixes_are_the_default(folder, capfd):
    Path("in.CSV").write_text("id,alt\n1,a cat\n2,\n")
    assert main(["--input", "in.CSV", "--column", "alt", "--format", "triples"]) == 0
    assert capfd.readouterr().out == "( cat )\n\n"
    Path("in.txt").write_text('{"text": "a cat"}')
    assert main(["--input", "in.txt", "--input_format", "jsonl", "--output", "out.dot"]) == 0
    assert Path("out.dot").read_text().startswith('digraph { label="a cat"')


@pytest.mark.parametrize(
    ("name", "content", "flags", "start"),
    [
        ("in.csv", "ID,caption\n007,a cat\n", [], '{"id": "007", "text": "a cat"'),
        ("in.jsonl", '{"image_id": 7, "caption": "a cat"}', [], '{"id": 7, "text": "a cat"'),
        ("in.csv", "id,caption\n7,a cat\n", ["--format=triples"], "( cat )"),
        ("in.csv", "file,caption\nx.jpg,a cat\n", ["--format=triples", "--id_column=file"], "x.jpg\t( cat )"),
    ],
)
def test_an_id_is_carried_from_a_gzipped_table(folder, capfd, name, content, flags, start):
    Path(f"{name}.gz").write_bytes(gzip.compress(content.encode()))
    assert main(["--input", f"{name}.gz", *flags]) == 0
    assert capfd.readouterr().out.startswith(start)


def test_a_cut_gzip_file_is_refused(folder, capfd):
    Path("in.txt.gz").write_bytes(gzip.compress(b"a cat\n")[:-4])
    assert main(["--input", "in.txt.gz"]) == 2
    assert "in.txt.gz is not a whole gzip file" in capfd.readouterr().err


def test_workers_keep_the_order(folder, capfd, small_batches):
    Path("in.txt").write_text("\n".join(CAPTIONS * 9), encoding="utf-8")
    assert main(["--input", "in.txt", "--workers", "2"]) == 0
    assert graphs_in(capfd.readouterr().out) == GRAPHS * 9


def test_an_endless_stream_is_parsed_lazily_by_workers(small_batches):
    graphs = parse_many(cycle(CAPTIONS), workers=2)
    assert [graph.to_dict() for graph in islice(graphs, 30)] == GRAPHS * 10


def test_a_program_gets_each_answer_before_it_sends_the_next_caption():
    with subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT) as process:
        for caption, graph in zip(CAPTIONS, GRAPHS, strict=True):
            process.stdin.write(caption.encode() + b"\n")
            process.stdin.flush()
            assert select.select([process.stdout], [], [], 120)[0]
            assert json.loads(process.stdout.readline()) == graph


@pytest.mark.parametrize(
    ("stream", "arguments", "shown"),
    [("stdout", ["a cat"], "└── cat"), ("stderr", ["--input=in.txt", "--output=out"], "3/3")],
)
def test_a_terminal_shows_a_tree_or_a_progress_bar(folder, monkeypatch, stream, arguments, shown):
    screen, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 80))
    monkeypatch.setattr("sgparse.cli._SECONDS_WITHOUT_BAR", 0)
    with os.fdopen(screen, "rb", buffering=0) as reader, os.fdopen(device, "w") as terminal:
        monkeypatch.setattr(sys, stream, terminal)
        assert main(arguments) == 0
        print("end", file=terminal, flush=True)
        assert shown in b"".join(iter(reader.readline, b"end\r\n")).decode()


def test_replacing_an_output_keeps_its_link_and_its_permissions(folder):
    Path("out.jsonl").touch(mode=0o600)
    Path("link").symlink_to("out.jsonl")
    assert main(["--input", "in.txt", "--output", "link"]) == 0
    assert graphs_in(Path("out.jsonl").read_text()) == GRAPHS
    assert Path("out.jsonl").stat().st_mode & 0o777 == 0o600


def test_standard_output_by_name_is_appended_to(tmp_path):
    (log := tmp_path / "log").write_text("kept\n")
    with log.open("a") as stdout:
        subprocess.run([*COMMAND, "a cat", "--output", "/dev/stdout"], stdout=stdout, cwd=ROOT, check=True)
    assert log.read_text().startswith("kept\n{")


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


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_names_the_output_file():
    result = subprocess.run([*COMMAND, "a cat", "--output", "/dev/full"], capture_output=True, cwd=ROOT)
    assert (result.returncode, result.stderr) == (
        1,
        b"sgparse: cannot write /dev/full: No space left on device\n",
    )


@pytest.mark.slow
def test_the_benchmark_runs(tmp_path):
    annotations = [{"image_id": 1, "caption": caption} for caption in CAPTIONS]
    (tmp_path / "coco.json").write_text(json.dumps({"images": [{"id": 1}], "annotations": annotations}))
    flags = [f"--captions={tmp_path / 'coco.json'}", "--rounds=1", "--per_round=30", "--growth=2", "--json"]
    result = json.loads(subprocess.check_output([sys.executable, "-m", "benchmarks.parse", *flags], cwd=ROOT))
    assert result["peak_megabytes_by_captions"].keys() == {"2", "20"}
    assert 1 < result["weights_megabytes"] <= 30


def test_the_benchmark_divides_captions_by_cpu_seconds(monkeypatch):
    from benchmarks import parse

    monkeypatch.setattr(parse, "_sides", lambda: dict.fromkeys(["ours", "fast", "peer"], list))
    clock = iter([0, 2, 2, 3, 3, 9])
    monkeypatch.setattr(parse, "time", SimpleNamespace(process_time=lambda: next(clock)))
    result = parse.speed(["a cat"], rounds=1, per_round=30)
    assert result["captions_per_cpu_second"]["median"] == 15
    assert result["speedup_over_scene_graph_parser"] == 3
