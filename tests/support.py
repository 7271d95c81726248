"""Small real things to test on: a text checkpoint, shards, recipes, and ways to start commands."""

import json
import multiprocessing
import os
import random
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import yaml

import sgparse
from pretrain.corpora.records import Record
from pretrain.corpora.scenes.pictures import random_scene
from pretrain.corpora.scenes.texts import captions_of, questions_of
from pretrain.engine.transfer import Delivery, Parcel
from pretrain.regions.types import ExtractorInfo, Regions, top_classes
from pretrain.shards.reader import Shards
from pretrain.shards.writer import Sample, write_shards

ROOT = Path(__file__).resolve().parents[1]
BIN = Path(sys.executable).parent

WORDS = """
    a the is to of left right above below small large red green blue yellow purple circle square triangle star
    what how many colour shape shapes size object are there ? .
"""
VOCABULARY = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
    *dict.fromkeys([*WORDS.split(), *"abcdefghijklmnopqrstuvwxyz"]),
    *(f"##{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"),
]

# Every size differs from the others, so that a mix-up of two cannot pass.
MICRO_MODEL = {
    "text_layers": 3,
    "text_width": 16,
    "text_heads": 2,
    "text_ffn": 28,
    "visual_layers": 2,
    "visual_width": 24,
    "visual_heads": 3,
    "visual_ffn": 18,
    "co_width": 20,
    "co_heads": 5,
    "positions": 40,
    "dropout": 0.0,
}
FEATURE_WIDTH, CLASS_COUNT = 13, 21

# Not is_available(): after that, a forked process cannot use a GPU.
needs_gpu = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")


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
    return Delivery(Parcel.of(batch), torch.device(device)).receive()


def write_text_checkpoint(folder, family="Bert", **settings):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 28}
    config = getattr(transformers, f"{family}Config")(vocab_size=len(VOCABULARY), **(sizes | settings))
    model = getattr(transformers, f"{family}Model")(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    transformers.BertTokenizer(vocab={token: n for n, token in enumerate(VOCABULARY)}).save_pretrained(folder)
    return folder


def random_regions(rng, class_scores="distribution", count=None):
    count = count or int(rng.integers(1, 9))
    corners = np.sort(rng.uniform(0, 1, (count, 2, 2)), axis=1).reshape(count, 4) * (640, 480, 640, 480)
    regions = Regions(
        np.array([640, 480], np.int32),
        corners.astype(np.float32),
        rng.normal(size=(count, FEATURE_WIDTH)).astype(np.float16),
        pooled=rng.normal(size=FEATURE_WIDTH).astype(np.float16),
    )
    if class_scores != "none":
        kept = 1 if class_scores == "label" else None
        ids, probabilities = top_classes(rng.dirichlet(np.ones(CLASS_COUNT), count).astype(np.float32))
        regions.class_ids, regions.class_probabilities = ids[:, :kept], probabilities[:, :kept]
    return regions


def extractor_info(class_scores="distribution", identity="random"):
    class_count = 0 if class_scores == "none" else CLASS_COUNT
    return ExtractorInfo("imported", identity, FEATURE_WIDTH, class_count, class_scores, has_pooled=True)


def scene_captions(images):
    rng = random.Random(0)
    return [captions_of(random_scene(rng), rng) for _ in range(images)]


def make_shards(
    folder, captions, class_scores="distribution", identity="random", records=None, seed=0, corpus="test"
):
    """An image of random regions for each list of captions, in several tars."""
    rng = np.random.default_rng(seed)
    records = records or [Record(str(number)) for number in range(len(captions))]
    samples = (
        Sample(record, random_regions(rng, class_scores), list(sgparse.parse_many(texts)))
        for record, texts in zip(records, captions, strict=True)
    )
    info = extractor_info(class_scores, identity)
    write_shards(folder, samples, corpus=corpus, extractor=info, skipped={}, images_per_shard=7)
    return Shards([folder])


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


def write_recipe(path, text_checkpoint):
    recipe = {
        "model": {**MICRO_MODEL, "text_checkpoint": str(text_checkpoint)},
        "train": {"steps": 6, "batch_size": 7, "precision": "fp32", "log_every": 2},
        "optimizer": {"learning_rate": 0.01, "warmup_steps": 2},
    }
    path.write_text(yaml.safe_dump(recipe))
    return path


def metrics_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def losses_of(run):
    return [record["loss"] for record in metrics_of(run)]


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
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["deepspeed", "--num_accelerators", count, "--master_port", port]
    environment = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    return run_process(*launcher, script, *arguments, check=check, OMP_NUM_THREADS="1", **environment)
