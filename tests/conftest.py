import os
import shutil

import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

from pretrain.common.environment import reserved_port  # noqa: E402
from pretrain.model import packing  # noqa: E402
from tests import support  # noqa: E402

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
packing.GPU_GRID_STEP = (
    1  # so that shapes are the same on a machine with a GPU; tests of rounding set their own
)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    # Not is_available(): after that, a forked process cannot use a GPU.
    if item.get_closest_marker("gpu") and not torch.cuda.device_count():
        pytest.skip("needs a GPU")


def _command(main, capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return support.Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def vil_pretrain(capsys, monkeypatch, text_checkpoint):
    from pretrain.cli import main

    monkeypatch.setattr("pretrain.commands.inspect.DEFAULT_TOKENIZER", str(text_checkpoint))
    return _command(main, capsys)


@pytest.fixture
def vil_finetune(capsys):
    from finetune.cli import main

    return _command(main, capsys)


@pytest.fixture
def master_port():
    with reserved_port() as port:
        yield port


@pytest.fixture(scope="session")
def text_checkpoint(tmp_path_factory):
    return support.write_text_checkpoint(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def tokenizer(text_checkpoint):
    from pretrain.model.tokenizer import Tokenizer

    return Tokenizer.of_checkpoint(str(text_checkpoint))


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    return support.make_shards(tmp_path_factory.mktemp("shards"), support.scene_captions(20))


@pytest.fixture(scope="session")
def recipe(tmp_path_factory, text_checkpoint):
    return support.write_recipe(tmp_path_factory.mktemp("recipe") / "micro.yaml", text_checkpoint)


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory, recipe, shards):
    """A finished run of the micro recipe in one plain process, with a checkpoint at steps 3 and 6."""
    run = tmp_path_factory.mktemp("pretrained") / "run"
    flags = ["--recipe", recipe, "--data.shards", shards, "--train.checkpoint_every", 3, "--out", run]
    # One thread, like the jobs that are compared with it bit for bit.
    done = support.run_process("vil-pretrain", "train", *flags, OMP_NUM_THREADS="1")
    assert done.out == f"{run / 'model'}\n"
    return run


@pytest.fixture
def copied_run(pretrained, tmp_path):
    """Without the figures that other tests' `evaluate` has left in it."""
    return shutil.copytree(pretrained, tmp_path / "run", ignore=shutil.ignore_patterns("evaluations"))
