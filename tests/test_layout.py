"""The rules of the layout that the import contracts do not hold."""

import re
import subprocess
import sys

import pytest

from finetune.cli import COMMANDS as FINETUNE_COMMANDS
from pretrain.cli import COMMANDS as PRETRAIN_COMMANDS
from tests.support import ROOT

FOLDERS = sorted(
    {
        path.parent
        for top in ("sgparse", "pretrain", "finetune", "benchmarks", "launch")
        for path in (ROOT / top).rglob("*")
        if path.suffix in (".py", ".html", ".c", ".sh")
    }
)
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")


def test_no_folder_of_source_has_more_than_20_modules():
    assert not [folder for folder in FOLDERS if len(list(folder.glob("[!_]*.py"))) > 20]


def test_the_manual_names_every_folder():
    assert not [folder for folder in FOLDERS if f"`{folder.relative_to(ROOT)}/`" not in ARCHITECTURE]


def test_the_paths_in_the_manuals_architecture_exist():
    paths = re.findall(r"`(\w+/[\w/.]*)`", ARCHITECTURE)
    assert "objectives/losses.py" in paths
    assert not [path for path in paths if not ((ROOT / path).exists() or (ROOT / "pretrain" / path).exists())]


@pytest.mark.parametrize(
    ("package", "commands"), [("pretrain", PRETRAIN_COMMANDS), ("finetune", FINETUNE_COMMANDS)]
)
def test_no_commands_help_waits_for_torch(package, commands):
    program = f"""
import contextlib, sys
from {package}.cli import main
for command in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
    assert "torch" not in sys.modules, command
"""
    done = subprocess.run(
        [sys.executable, "-c", program, *commands], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("usage:") == len(commands)
