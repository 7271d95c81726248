"""Holding the packed model to the padded one."""

import torch

from pretrain.model.config import ModelConfig
from pretrain.model.pretraining import PretrainingModel
from pretrain.objectives.batches import PretrainingBatches
from pretrain.objectives.config import ObjectivesConfig
from pretrain.objectives.losses import pretraining_losses
from tests.padded import PaddedModel, pad, padded_losses
from tests.support import MICRO_MODEL, to_device


def model_and_batches(shards, tokenizer, image_token="mean", **objectives):
    torch.manual_seed(0)
    config = ModelConfig(**MICRO_MODEL, image_token=image_token)
    model = PretrainingModel(config, tokenizer, shards.extractor)
    for parameter in model.parameters():  # at its usual small start, attention is too even to show a fault
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model, PretrainingBatches(shards, tokenizer, config, ObjectivesConfig(**objectives), seed=0)


def assert_same_as_padded(model, batch, device="cpu", packed=None):
    """`packed` is the same batch in another form."""

    def values_and_gradients(terms):
        total = sum(term.loss / max(1, batch.counts[name]) for name, term in terms.items())
        return terms, torch.autograd.grad(total, list(model.parameters()))

    model.to(device)
    padded_batch = to_device(pad(batch, model.extractor.class_count), device)
    found = values_and_gradients(pretraining_losses(model, to_device(packed or batch, device)))
    padded = values_and_gradients(padded_losses(PaddedModel(model), padded_batch))
    torch.testing.assert_close(found, padded, atol=1e-4, rtol=1e-5)
    return found[1]
