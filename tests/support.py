"""Ways to start commands and to damage files, and the small real things of benchmarks.support.fixtures."""

import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import yaml

from benchmarks.support.fixtures import (  # noqa: F401
    CLASS_COUNT,
    FEATURE_WIDTH,
    MICRO_MODEL,
    VOCABULARY,
    WORDS,
    extractor_info,
    losses_of,
    make_shards,
    metrics_of,
    random_regions,
    scene_captions,
    write_recipe,
    write_text_checkpoint,
)
from pretrain.common.environment import reserved_port
from pretrain.corpora.scenes import questions_of, random_scene
from pretrain.engine.data.transfer import DeviceCopy, PackedBatch

ROOT = Path(__file__).resolve().parents[1]
BIN = Path(sys.executable).parent

needs_gpu = pytest.mark.gpu


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def refused(self, *fragments):
        """Bad input ends with status 2, no result, and one line that names the cause."""
        message = self.err.splitlines()[-1]
        assert (self.status, self.out) == (2, ""), self.err
        assert "Traceback" not in self.err
        assert message.startswith("vil-")
        for fragment in fragments:
            assert str(fragment) in message


def shared(relative):
    path = ROOT.parent / "shared" / "data" / relative
    if not path.exists():
        pytest.skip(f"needs the real sample ../shared/data/{relative}")
    return path


def to_device(batch, device):
    return DeviceCopy(PackedBatch.of(batch), torch.device(device)).receive()


def flip_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def damage_image(folder, image):
    """Flip a bit in the regions of an image of `make_shards`, and return its tar."""
    tar = sorted(folder.glob("*.tar"))[image // 7]
    entry = np.load(tar.with_suffix(".index.npz"))["images"][image % 7]
    flip_bit(tar, int(entry["offset"] + entry["length"]) - 1)
    return tar


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def write_questions(folder, images):
    """Scene questions about images 0 to `images` - 1."""
    rng = random.Random(0)
    asked = [(image, entry) for image in range(images) for entry in questions_of(random_scene(rng), rng)[:3]]
    questions = [
        {"question_id": n, "image_id": image, "question": q.text} for n, (image, q) in enumerate(asked)
    ]
    annotations = [{"question_id": n, "answers": [{"answer": q.answer}]} for n, (_, q) in enumerate(asked)]
    return (
        write_json(folder / "questions.json", {"questions": questions}),
        write_json(folder / "annotations.json", {"annotations": annotations}),
    )


def run_process(*command, check=True, cwd=ROOT, **environment):
    environment = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **environment}
    arguments = [str(part) for part in command]
    done = subprocess.run(arguments, capture_output=True, text=True, cwd=cwd, env=environment, timeout=900)
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return Outcome(done.returncode, done.stdout, done.stderr)


def _forked_main(arguments, environment, folder, prepare):
    from pretrain.cli import main

    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    for descriptor, name in [(1, "out"), (2, "err")]:
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT), descriptor)
    if prepare:
        prepare()
    sys.exit(main(arguments))


def run_forked(*arguments, prepare=None, **environment):
    """`vil-pretrain` in a process of its own, forked from one that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["pretrain.engine.fit", "pretrain.task", "transformers.models.bert.modeling_bert", "tests.support"]
    )
    with tempfile.TemporaryDirectory() as name:
        folder, environment = Path(name), {**os.environ, **environment}
        process = context.Process(
            target=_forked_main, args=([*map(str, arguments)], environment, folder, prepare)
        )
        process.start()
        process.join(900)
        process.kill()
        return Outcome(process.exitcode, (folder / "out").read_text(), (folder / "err").read_text())


def run_on_ranks(count, script, *arguments, check=True):
    """Through DeepSpeed's own launcher, on the CPU and on loopback."""
    environment = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    with reserved_port() as port:
        launcher = ["deepspeed", "--num_accelerators", count, "--master_port", port]
        return run_process(*launcher, script, *arguments, check=check, OMP_NUM_THREADS="1", **environment)


def as_release_0_1(run, edit=lambda recipe: None):
    """Rewrite a run's recipes and checkpoints as release 0.1 stored them."""
    from pretrain.engine.run.checkpoints import list_checkpoints, read_state, write_state

    for path in [run / "config.yaml", *run.glob("checkpoints/*/recipe.yaml")]:
        edit(recipe := yaml.safe_load(path.read_text()) | {"format_version": 1})
        path.write_text(yaml.safe_dump(recipe))
    for record in run.rglob("training_images.npz"):
        record.unlink()
    for checkpoint in list_checkpoints(run):
        state = read_state(checkpoint)
        (checkpoint / "state.json").unlink()
        write_state(checkpoint, state)
