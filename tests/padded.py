"""The plain, padded ERNIE-ViL: the oracle for the packed model, and the baseline of its benchmark.

It reads a PretrainingModel's parameters, but shares none of its computation. As in ViLBERT and VOLTA,
every layer and both big heads run on every position of fixed-size tensors.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from pretrain.engine.task import Term
from pretrain.objectives.config import TEXT_OBJECTIVES

IGNORED = -100


class PaddedBatch(NamedTuple):
    token_ids: torch.Tensor  # [B, text]
    text_mask: torch.Tensor
    features: torch.Tensor  # [B, regions, F]
    boxes: torch.Tensor
    region_mask: torch.Tensor
    token_labels: torch.Tensor  # [B, text], IGNORED where nothing is predicted
    token_objectives: torch.Tensor
    is_region_target: torch.Tensor  # [B, regions]
    region_labels: torch.Tensor  # [B, regions, classes or F]
    matches: torch.Tensor
    regresses: bool
    counts: dict


def pad(batch, class_count, text_length=36, region_length=37):
    samples = len(batch.matches)

    def padded(rows, layout, length, fill=0):
        lengths = layout.grid.occupied.sum(1).tolist()
        grid = pad_sequence([*rows.split(lengths), rows.new_zeros(length, *rows.shape[1:])], True, fill)
        return grid[:samples]

    def at_targets(values, layout, length, fill=0):
        rows = values.new_full((len(layout.grid.cell_of_row), *values.shape[1:]), fill)
        rows[layout.output_rows[samples:]] = values
        return padded(rows, layout, length, fill)

    text, regions = (batch.text.layout, text_length), (batch.regions.layout, region_length)
    labels = batch.region_values.float()
    if batch.region_classes is not None:
        labels = torch.zeros(len(labels), class_count).scatter(1, batch.region_classes, labels)
    return PaddedBatch(
        token_ids=padded(batch.text.token_ids, *text),
        text_mask=padded(torch.ones_like(batch.text.token_ids), *text).bool(),
        features=padded(batch.regions.features, *regions),
        boxes=padded(batch.regions.boxes, *regions),
        region_mask=padded(torch.ones(len(batch.regions.boxes)), *regions).bool(),
        token_labels=at_targets(batch.token_labels, *text, fill=IGNORED),
        token_objectives=at_targets(batch.token_objectives.long().argmax(1), *text, fill=IGNORED),
        is_region_target=at_targets(torch.ones(len(labels)), *regions),
        region_labels=at_targets(labels, *regions),
        matches=batch.matches,
        regresses=batch.region_classes is None,
        counts=batch.counts,
    )


class PaddedModel(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.config = model, model.config

    def forward(self, batch):
        model, backbone, config = self.model, self.model.backbone, self.config
        embedding = backbone.text_embedding
        places = embedding.positions.weight[: batch.token_ids.shape[1]]
        text = embedding.words(batch.token_ids) + places + embedding.segments.weight[0]
        text = self.drop(embedding.norm(text))
        embedding = backbone.region_embedding
        visual = embedding.features(batch.features.to(text.dtype)) + embedding.boxes(
            batch.boxes.to(text.dtype)
        )
        visual = self.drop(embedding.norm(visual))

        for depth, layer in enumerate(backbone.text_layers):
            block = depth - (config.text_layers - config.visual_layers)
            if block >= 0:
                text, visual = self.co_attention(backbone.co_attention[block], text, visual, batch)
                visual = self.layer(
                    backbone.visual_layers[block], visual, batch.region_mask, config.visual_heads
                )
            text = self.layer(layer, text, batch.text_mask, config.text_heads)

        fused = backbone.text_pooler(text[:, 0]).relu() * backbone.visual_pooler(visual[:, 0]).relu()
        return (
            F.linear(model.token_transform(text), backbone.text_embedding.words.weight, model.token_bias),
            model.region_decoder(model.region_transform(visual)),
            model.matching_decoder(self.drop(fused)),
        )

    def drop(self, values):
        return F.dropout(values, self.config.dropout, self.training)

    def attention(self, queries, keys, values, key_mask, heads):
        split = [part.unflatten(2, (heads, -1)).transpose(1, 2) for part in (queries, keys, values)]
        dropout = self.config.dropout if self.training else 0.0
        attended = F.scaled_dot_product_attention(*split, key_mask[:, None, None], dropout)
        return attended.transpose(1, 2).flatten(2)

    def finish(self, attention_output, feed_forward, attended, inputs):
        middle = attention_output.norm(inputs + self.drop(attention_output.project(attended)))
        inner = F.gelu(feed_forward.expand(middle))
        return feed_forward.output.norm(middle + self.drop(feed_forward.output.project(inner)))

    def layer(self, layer, inputs, mask, heads):
        queries, keys, values = F.linear(inputs, layer.qkv.weight, layer.qkv.bias).chunk(3, 2)
        attended = self.attention(queries, keys, values, mask, heads)
        return self.finish(layer.attention_output, layer.feed_forward, attended, inputs)

    def co_attention(self, block, text, visual, batch):
        text_q, text_k, text_v = F.linear(text, block.text_qkv.weight, block.text_qkv.bias).chunk(3, 2)
        image_q, image_k, image_v = F.linear(visual, block.visual_qkv.weight, block.visual_qkv.bias).chunk(
            3, 2
        )
        for_text = self.attention(text_q, image_k, image_v, batch.region_mask, self.config.co_heads)
        for_visual = self.attention(image_q, text_k, text_v, batch.text_mask, self.config.co_heads)
        return (
            self.finish(block.text_output, block.text_feed_forward, for_text, text),
            self.finish(block.visual_output, block.visual_feed_forward, for_visual, visual),
        )


def padded_losses(model, batch):
    tokens, regions, matching = (output.float() for output in model(batch))
    losses = F.cross_entropy(tokens.flatten(0, 1), batch.token_labels.flatten(), reduction="none")
    with torch.no_grad():
        hits = (tokens.max(2).indices == batch.token_labels).flatten().float()
    terms = {}
    for number, name in enumerate(TEXT_OBJECTIVES):
        counted = batch.token_objectives.flatten() == number
        terms[name] = Term((losses * counted).sum(), (hits * counted).sum())

    if batch.regresses:
        losses = F.mse_loss(regions, batch.region_labels, reduction="none").mean(2)
    else:
        losses = F.kl_div(regions.log_softmax(2), batch.region_labels, reduction="none").sum(2)
    hits = regions.argmax(2) == batch.region_labels.argmax(2)
    terms["region"] = Term((losses * batch.is_region_target).sum(), (hits * batch.is_region_target).sum())
    hits = (matching.argmax(1) == batch.matches).float()
    terms["matching"] = Term(F.cross_entropy(matching, batch.matches, reduction="sum"), hits.sum())
    return terms
