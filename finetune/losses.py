"""Binary cross-entropy on soft scores, summed over the answers."""

import torch
import torch.nn.functional as F

from finetune.batches import VqaBatch
from pretrain.engine.task import Forward, Term


def vqa_losses(model: Forward, batch: VqaBatch) -> dict[str, Term]:
    logits = model(batch.text, batch.regions).float()
    targets = torch.zeros_like(logits).index_put_(tuple(batch.target_cells), batch.target_scores)
    loss = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
    return {"answer": Term(loss, targets.gather(1, logits.argmax(1, keepdim=True)).sum())}
