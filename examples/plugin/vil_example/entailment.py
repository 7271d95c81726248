"""A task, visual entailment: does an image contradict a hypothesis, leave it open, or entail it?"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from finetune import extending as vil

LABELS = ["contradiction", "neutral", "entailment"]
COLUMNS = {
    "image": ["image", "Flickr30kID"],
    "hypothesis": ["hypothesis"],
    "label": ["label", "gold_label"],
    "split": ["split"],
}


class EntailmentModel(vil.ScoringModel):
    kind = "entailment"

    def build_heads(self):
        return {"classifier": vil.ScoreHead(self.config.co_width, len(LABELS))}

    def forward(self, text, regions):
        return self.classifier(self.head_dropout(self.backbone(text, regions).fused))


@dataclass(kw_only=True)
class Hypothesis(vil.Example):
    label: int


def read_hypotheses(path, encoding):
    hypotheses = []
    for row in vil.read_table(path, COLUMNS, encoding, optional=["label", "split"]):
        hypothesis = Hypothesis(image=row["image"], text=row["hypothesis"], split=row.split, label=-1)
        if (label := (row.get("label") or "").lower()) in LABELS:
            hypothesis.label = LABELS.index(label)
        else:
            hypothesis.label_error = f"{row.place}: the label must be one of {', '.join(LABELS)}"
        hypotheses.append(hypothesis)
    if not hypotheses:
        raise vil.InputError(f"{path}: holds no hypotheses")
    return hypotheses


class Batch(NamedTuple):
    inputs: Any
    labels: Tensor
    numbers: Tensor  # which examples these are
    counts: dict[str, int]  # of each loss's targets


class Batches(vil.ExampleBatches):
    """Indexed by positions in an endless stream, which a seed shuffles anew for each epoch."""

    def __getitem__(self, positions):
        numbers, images, replaced = self.read(positions)
        inputs = self.packer.pack([self.items[number].text for number in numbers], images)
        labels = torch.tensor([self.items[number].label for number in numbers])
        counts = {"entailment": len(numbers), "replaced_samples": replaced}
        return Batch(inputs, labels, torch.from_numpy(numbers), counts)

    def predict_batch(self, model, batch):
        return model(*batch.inputs)

    def score(self, logits):
        hits = is_right(logits, torch.tensor([item.label for item in self.items]))
        return vil.accuracy("accuracy", hits, 1 / len(LABELS), self.images)

    def write(self, logits, path):
        pairs = zip(self.items, logits.argmax(1).tolist(), strict=True)
        rows = ([item.image, item.text, LABELS[label]] for item, label in pairs)
        vil.write_table(path, ["image", "hypothesis", "label"], rows)

    def fingerprint(self):
        return vil.fingerprint(self.texts, [item.label for item in self.items], self.images.tolist())


def is_right(logits, labels):
    return vil.is_hit(logits, F.one_hot(labels, len(LABELS)).bool())


def build_task(recipe, run):
    data = recipe.data
    shards = data.open(run.folder)
    files = [
        (path, read_hypotheses(path, data.encoding)) for path in (data.table, data.validation_table) if path
    ]
    training, validation, _ = vil.split_examples(data, shards, files[:1], files[1:])
    model = vil.start_model(EntailmentModel, recipe, run, shards.extractor)
    batches = Batches(shards, model.packer, training, recipe.train.seed)
    held = Batches(shards, model.packer, validation)

    def losses(model, batch):
        logits = model(*batch.inputs)
        loss = F.cross_entropy(logits, batch.labels, reduction="sum", label_smoothing=recipe.label_smoothing)
        return {"entailment": vil.Term(loss, correct=is_right(logits, batch.labels).float().sum())}

    task = vil.examples_task(recipe, run, model, batches, held, losses, ["entailment"], maximised="accuracy")
    task.fingerprints["data.table"] = batches.fingerprint()
    if validation:
        task.fingerprints["data.validation_table"] = held.fingerprint()
    return task


class EntailmentPredictor(vil.Predictor):
    model_class = EntailmentModel

    def read(self, shards, labelled):
        hypotheses = read_hypotheses(self.options.table, self.options.encoding)
        examples = vil.find_examples(hypotheses, shards, self.options.table, self.options.split, labelled)
        return Batches(shards, self.model.packer, examples)

    def ask(self):
        model, texts = self.model, [self.options.hypothesis]
        model.report_cut(texts)
        [logits] = model.infer(*model.packer.pack(texts, [model.extract(self.options.photograph)]))
        return dict(zip(LABELS, vil.require_finite(logits).softmax(0).tolist(), strict=True))
