"""A task, visual entailment: does an image contradict a hypothesis, leave it open, or entail it?"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from finetune import extending as vil

LABELS = ["contradiction", "neutral", "entailment"]
COLUMNS = {"image": ["image", "Flickr30kID"], "hypothesis": ["hypothesis"], "label": ["label", "gold_label"]}


class EntailmentModel(vil.ScoringModel):
    kind = "entailment"

    def build_heads(self):
        return {"classifier": vil.ScoreHead(self.config.co_width, len(LABELS))}

    def forward(self, text, regions):
        return self.classifier(self.head_dropout(self.backbone(text, regions).fused))


class Batch(NamedTuple):
    inputs: Any
    labels: Tensor
    numbers: Tensor  # which examples these are
    counts: dict[str, int]  # of each loss's targets


class Batches:
    """Indexed by positions in an endless stream, which a `seed` shuffles anew for each epoch."""

    def __init__(self, table, encoding, shards, model, seed=None, excluded=()):
        rows = list(vil.read_table(table, COLUMNS, encoding))
        for row in rows:
            if row["label"].lower() not in LABELS:
                raise vil.InputError(f"{row.place}: the label must be one of {', '.join(LABELS)}")
        images = vil.ImageFinder(shards).find([row["image"] for row in rows], table)
        kept = np.flatnonzero(~np.isin(images, excluded))
        if not len(kept):
            raise vil.InputError(f"{table}: has no row to use")
        self.texts = [rows[number]["hypothesis"] for number in kept]
        self.labels = torch.tensor([LABELS.index(rows[number]["label"].lower()) for number in kept])
        self.examples, self.packer = vil.ImageExamples(shards, images[kept], seed), model.packer
        self.fingerprint = vil.fingerprint(self.texts, self.labels.tolist(), images[kept].tolist())

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, positions):
        numbers, images, replaced = self.examples.read(positions)
        inputs = self.packer.pack([self.texts[number] for number in numbers], images)
        counts = {"entailment": len(numbers), "replaced_samples": replaced}
        return Batch(inputs, self.labels[numbers], torch.from_numpy(numbers), counts)


@torch.no_grad()
def accuracy(model, batches, ranks, batch_size):
    logits = vil.map_examples(lambda batch: model(*batch.inputs), batches, ranks, batch_size)
    return {"accuracy": (vil.require_finite(logits).argmax(1) == batches.labels).double().mean().item()}


def build_task(recipe, run):
    data, train = recipe.data, recipe.train
    shards = data.open(run.folder)
    model = vil.start_model(EntailmentModel, recipe, run, shards.extractor)
    batches = Batches(data.table, data.encoding, shards, model, train.seed, data.excluded(shards))

    def losses(model, batch):
        logits = model(*batch.inputs)
        loss = F.cross_entropy(logits, batch.labels, reduction="sum", label_smoothing=recipe.label_smoothing)
        return {"entailment": vil.Term(loss, correct=(logits.argmax(1) == batch.labels).float().sum())}

    task = vil.fine_tuning_task(recipe, model, shards, batches, losses, ["entailment"])
    task.fingerprints["data.table"] = batches.fingerprint
    if data.validation_table:
        held = Batches(data.validation_table, data.encoding, shards, model)
        task.fingerprints["data.validation_table"] = held.fingerprint
        task.validate = lambda model, ranks: accuracy(model, held, ranks, train.micro_batch_size)
        task.maximised = "accuracy"
    return task


def evaluate(program, arguments):
    command = vil.ModelCommand(program, "The share of the hypotheses that get the right label.")
    command.add_argument("--table", type=Path, required=True)
    with command.running(EntailmentModel, arguments) as (options, model, shards, ranks):
        batches = Batches(options.table, options.encoding, shards, model)
        command.report(accuracy(model, batches, ranks, options.batch_size))
