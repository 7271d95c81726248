"""The baselines' equations for one question and one image, without packing, grids or fused layers."""

import torch
import torch.nn.functional as F


def butd(model, words, features):
    def gated_tanh(weight, bias, x):
        (w, gate_w), (b, gate_b) = weight.chunk(2), bias.chunk(2)
        return torch.tanh(x @ w.T + b) * torch.sigmoid(x @ gate_w.T + gate_b)

    def f(layer, x):
        return gated_tanh(layer.weight, layer.bias, x)

    q = model.reader(model.words(words))[0][-1]
    v = features / features.square().mean(1, keepdim=True).sqrt()
    weight = torch.cat([model.attention_region.weight, model.attention_question.weight], 1)
    joint = gated_tanh(weight, model.attention_region.bias, torch.cat([v, q.expand(len(v), -1)], 1))
    alpha = (joint @ model.attention_score[1].weight[0]).softmax(0)
    h = f(model.fuse_question, q) * f(model.fuse_image, alpha @ v)
    return model.answer_decoder(f(model.classifier, h)), alpha


def updn(model, words, v):
    def wn(layer, x):
        return x @ (layer.gain * layer.weight / layer.weight.square().sum().sqrt()).T + layer.bias

    q = model.reader(model.words(words))[0][-1]
    joint = wn(model.attention_region, v).relu() * wn(model.attention_question, q).relu()
    alpha = wn(model.attention_score[1], joint)[:, 0].softmax(0)
    h = wn(model.fuse_question, q).relu() * wn(model.fuse_image, alpha @ v).relu()
    return wn(model.answer_decoder, wn(model.classifier, h).relu()), alpha


def mcan(model, words, features):
    config = model.config

    def norm(layer, x):
        return layer.weight * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6) + layer.bias

    def attention(block, x, y):
        q, k, v = (
            part.unflatten(1, (config.heads, -1)).transpose(0, 1)
            for part in (block.query(x), *block.key_value(y).chunk(2, 1))
        )
        attended = ((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(0, 1).flatten(1)
        return norm(block.output.norm, x + block.output.project(attended))

    def ffn(unit, x):
        return norm(unit.output.norm, x + unit.output.project(F.relu(unit.expand[0](x))))

    def sa(depth, y):
        if config.layer == "id-ga":
            return y
        unit = model.question_layers[depth]
        return ffn(unit, attention(unit.own, y, y))

    def reduce(block, x):
        alpha = block.score(F.relu(block.expand[0](x)))[:, 0].softmax(0)
        return block.project(alpha @ x), alpha

    y, x = model.reader(model.words(words))[0], model.region_embedding(features)
    if config.arrangement == "encoder-decoder":
        for depth in range(config.layers):
            y = sa(depth, y)
    for depth, unit in enumerate(model.region_layers):
        if config.arrangement == "stacking":
            y = sa(depth, y)
        if config.layer == "sa-sga":
            x = attention(unit.own, x, x)
        x = ffn(unit, attention(unit.guided, x, y))
    (question, _), (image, alpha) = reduce(model.question_reduction, y), reduce(model.region_reduction, x)
    return model.answer_decoder(norm(model.fused_norm, question + image)), alpha
