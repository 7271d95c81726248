import re

import pytest


def test_no_message_shows_the_login_or_the_query_of_a_url(vil_pretrain, pretrained, shards, tmp_path):
    url = "https://me:secret@photos.invalid/a.jpg?token=secret"
    flags = ["--shards", shards, "--captions", tmp_path / "pairs.csv", "--out", tmp_path / "scores.csv"]
    for other_row, status in (("", 2), ("0,a star\n", 0)):  # an error, then a warning
        (tmp_path / "pairs.csv").write_text(f"image,caption\n{url},a star\n{other_row}")
        done = vil_pretrain("match", pretrained / "model", *flags)
        assert (
            done.status == status and "https://photos.invalid/a.jpg" in done.err and "secret" not in done.err
        )


def test_each_command_tells_its_version(vil_pretrain, vil_finetune, capsys):
    for command in (vil_pretrain, vil_finetune):
        with pytest.raises(SystemExit, match="0"):
            command("--version")
        assert re.fullmatch(r"vil-\w+ \d+\.\d+\.\d+\n", capsys.readouterr().out)
