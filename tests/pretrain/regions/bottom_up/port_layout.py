"""Random weights under the Detectron2 port's names, and a plain forward pass over them."""

import pickle
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torchvision.ops import roi_pool

STAGES = ("backbone.res2", "backbone.res3", "backbone.res4", "roi_heads.res5")
RPN, PREDICTOR = "proposal_generator.rpn_head", "roi_heads.box_predictor"
ANCHORS = "proposal_generator.anchor_generator.cell_anchors.0"
BGR_MEAN = (102.9801, 115.9465, 122.7717)


def port_shapes(blocks, width, proposer_width, classes, attributes):
    shapes = {ANCHORS: (12, 4), f"{PREDICTOR}.cls_embedding.weight": (classes + 1, 4 * width)}

    def add(name, *shape, normed=True):
        parts = ("norm.weight", "norm.bias", "norm.running_mean", "norm.running_var") if normed else ("bias",)
        shapes.update({f"{name}.weight": shape} | {f"{name}.{part}": shape[:1] for part in parts})

    add("backbone.stem.conv1", width, 3, 7, 7)
    inputs = width
    for number, stage in enumerate(STAGES):
        inner = width << number
        add(f"{stage}.0.shortcut", 4 * inner, inputs, 1, 1)
        for block in range(blocks[number]):
            add(f"{stage}.{block}.conv1", inner, inputs, 1, 1)
            add(f"{stage}.{block}.conv2", inner, inner, 3, 3)
            add(f"{stage}.{block}.conv3", inputs := 4 * inner, inner, 1, 1)
    add(f"{RPN}.conv", proposer_width, 16 * width, 3, 3, normed=False)
    add(f"{RPN}.objectness_logits", 12, proposer_width, 1, 1, normed=False)
    add(f"{RPN}.anchor_deltas", 48, proposer_width, 1, 1, normed=False)
    add(f"{PREDICTOR}.cls_score", classes + 1, inputs, normed=False)
    add(f"{PREDICTOR}.bbox_pred", 4 * classes, inputs, normed=False)
    add(f"{PREDICTOR}.fc_attr", 8 * width, 36 * width, normed=False)
    add(f"{PREDICTOR}.attr_score", attributes + 1, 8 * width, normed=False)
    return shapes


def random_weights(shapes):
    torch.manual_seed(0)
    weights = {
        name: torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5 for name, shape in shapes.items()
    }
    weights |= {
        name: 0.5 + torch.rand(shapes[name]) for name in shapes if name.endswith(("_var", "norm.weight"))
    }
    weights["backbone.stem.conv1.weight"] /= 50
    sides = 20 + 40 * torch.rand(12, 2)
    return weights | {ANCHORS: 8 + torch.cat([-sides, sides], 1) / 2}


def plain_regions(weights, blocks, rgb, boxes):
    """The features, class logits and attribute logits of `boxes` in an [H, W, 3] image."""

    def conv(name, maps, **options):
        norm = (weights[f"{name}.norm.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return F.batch_norm(F.conv2d(maps, weights[f"{name}.weight"], **options), *norm)

    def run_stage(number, maps, stride, dilation=1):
        for block in range(blocks[number]):
            name = f"{STAGES[number]}.{block}"
            hidden = conv(f"{name}.conv1", maps, stride=1 if block else stride).relu()
            hidden = conv(f"{name}.conv2", hidden, padding=dilation, dilation=dilation).relu()
            skipped = maps if block else conv(f"{name}.shortcut", maps, stride=stride)
            maps = (conv(f"{name}.conv3", hidden) + skipped).relu()
        return maps

    def linear(name, rows):
        return F.linear(rows, weights[f"{PREDICTOR}.{name}.weight"], weights[f"{PREDICTOR}.{name}.bias"])

    maps = (rgb.flip(2) - torch.tensor(BGR_MEAN)).permute(2, 0, 1)[None]
    maps = F.max_pool2d(conv("backbone.stem.conv1", maps, stride=2, padding=3).relu(), 3, 2, ceil_mode=True)
    for number, stride in enumerate((1, 2, 2)):
        maps = run_stage(number, maps, stride)
    features = run_stage(3, roi_pool(maps, [boxes], 14, 1 / 16), 1, dilation=2).mean((2, 3))
    class_logits = linear("cls_score", features)
    embedded = weights[f"{PREDICTOR}.cls_embedding.weight"][class_logits.argmax(1)]
    hidden = linear("fc_attr", torch.cat([features, embedded], 1)).relu()
    return features, class_logits, linear("attr_score", hidden)


def write_pickle(path, weights, protocol=3):
    arrays = OrderedDict((name, tensor.numpy()) for name, tensor in weights.items())
    path.write_bytes(pickle.dumps({"model": arrays, "__author__": "a test"}, protocol))
    return path
