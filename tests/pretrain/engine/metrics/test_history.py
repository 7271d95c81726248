from pretrain.engine.metrics import logger


def test_a_resume_keeps_every_earlier_step_of_an_edited_file(tmp_path, monkeypatch):
    heard, path = [], tmp_path / "metrics.jsonl"
    monkeypatch.setattr(logger.log, "warning", lambda *parts: heard.append(parts[-1]))
    lines = ['\ufeff{"step": 1, "loss": 3}', "", '{"loss":2,"step":2}\r', "# a note", "[]", ' {"step": 3}']
    path.write_text("\n".join([*lines, '{"step": 4}', '{"step": 5, "lo']), encoding="utf-8")
    logger.truncate_metrics(path, first_step=4)
    assert path.read_bytes() == b'{"step": 1, "loss": 3}\n{"loss":2,"step":2}\n{"step": 3}\n'
    assert heard == ["4, 5"]


def test_a_last_record_without_its_line_feed_is_kept(tmp_path):
    (path := tmp_path / "metrics.jsonl").write_text('{"step": 1}')
    logger.truncate_metrics(path, first_step=2)
    assert path.read_text() == '{"step": 1}\n'
