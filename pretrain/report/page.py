"""The page itself. Its template escapes every value, and its policy allows no script and no request."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import jinja2

from pretrain.common.errors import InputError
from pretrain.common.files import atomic_write, make_folder, reading, writing
from pretrain.report import charts
from pretrain.report.gallery import Gallery
from pretrain.report.runs import RunRecord
from pretrain.report.sections import sections_of

_GENERATOR = "vil-pretrain report"
_HEAD_BYTES = 256


def check_destination(path: Path) -> None:
    """An earlier report may be replaced, but nothing else."""
    with reading(path):
        if not path.exists():
            return
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
            if not head or f'content="{_GENERATOR}"'.encode() in head:
                return
    raise InputError(f"{path}: exists and is not a report; choose another --out")


def write_page(path: Path, runs: Sequence[RunRecord], gallery: Gallery) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("pretrain.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(width=charts.WIDTH, height=charts.HEIGHT)
    page = templates.get_template("page.html").render(
        generator=_GENERATOR,
        written=datetime.now().astimezone(),
        runs=runs,
        sections=sections_of(runs),
        gallery=gallery,
    )
    make_folder(path.parent)
    with writing(path), atomic_write(path) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")  # a file's name need not be UTF-8
