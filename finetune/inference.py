"""Answers from a fine-tuned model."""

from collections.abc import Iterator

import torch

from finetune.batches import VqaBatches, pack_inputs
from finetune.model import VqaModel
from pretrain.engine.loader import load_steps
from pretrain.engine.ranks import Ranks
from pretrain.regions.types import Regions


@torch.inference_mode()
def best_answers(model: VqaModel, batches: VqaBatches, batch_size: int) -> Iterator[str]:
    """One for each question, in order."""
    ranks = Ranks.alone()
    model.to(ranks.device)
    for ((batch, _),) in load_steps(batches, range(len(batches)), batch_size, batch_size, ranks):
        yield from (model.answers[number] for number in model(batch.text, batch.regions).argmax(1).tolist())


@torch.inference_mode()
def likeliest_answers(model: VqaModel, regions: Regions, question: str, count: int) -> dict[str, float]:
    """The best answers with their softmax probabilities. The model must be on the CPU."""
    probabilities = model(*pack_inputs([question], [regions], model.tokenizer, model.config))[0].softmax(0)
    best = probabilities.argsort(descending=True)[:count].tolist()
    return {model.answers[number]: float(probabilities[number]) for number in best}
