"""A task's part in the commands `evaluate`, `predict` and `ask`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jsonargparse import Namespace
from torch import Tensor

from finetune.batches import ExampleBatches
from pretrain.common.accuracy import Metrics
from pretrain.common.tensors import require_finite
from pretrain.engine.ranks import Ranks
from pretrain.inference.outputs import TABLE_SUFFIXES
from pretrain.model.stored import StoredModel
from pretrain.shards.reader import Shards


@dataclass
class Predictor:
    """Runs a model as a command's flags ask. A task's subclass writes `read` and `ask`."""

    model: Any
    options: Namespace

    model_class: ClassVar[type[StoredModel]]
    suffixes: ClassVar[tuple[str, ...]] = TABLE_SUFFIXES
    """The kinds of file that `predict` writes. Empty for any."""

    def read(self, shards: Any, labelled: bool) -> ExampleBatches:
        """Read the examples that the flags name."""
        raise NotImplementedError

    def ask(self) -> Metrics | list[Metrics]:
        """Return the result for one image, or a list of texts, each with its `probability`."""
        raise NotImplementedError

    def evaluate(self, shards: Shards, ranks: Ranks) -> Metrics:
        batches = self.read(shards, labelled=True)
        predictions, cut = self._run(batches, ranks)
        seen = self.model.training_images.overlap(batches.examples.resolver, batches.images)
        return ranks.on_main(lambda: batches.score(predictions)) | seen | {"cut_texts": cut}

    def predict(self, images: Any, ranks: Ranks) -> Metrics:
        """Write the file of --out, and return counts to print."""
        batches = self.read(images, labelled=False)
        predictions, cut = self._run(batches, ranks)
        counts = ranks.on_main(lambda: batches.write(predictions, self.options.out))
        return {"rows": len(batches), "cut_texts": cut, **(counts or {})}

    def _run(self, batches: ExampleBatches, ranks: Ranks) -> tuple[Tensor, int]:
        """Return the predictions, and the count of texts that were cut."""
        cut = ranks.on_main(lambda: self.model.report_cut(batches.texts))
        if self.options.get("shuffle_images"):
            batches.shuffle_images()
        batch_size = max(1, self.options.batch_size // batches.pairs_per_example)
        workers = 0 if self.options.get("images") else None  # an extractor cannot be forked
        return require_finite(batches.predict(self.model, ranks, batch_size, workers)), cut
