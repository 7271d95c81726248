import pytest
import torch

from pretrain.common.errors import InputError
from pretrain.engine.config import OptimizerConfig
from pretrain.engine.optimizer import build_optimizer
from pretrain.model.backbone import ErnieVil
from pretrain.model.config import ModelConfig


@pytest.mark.parametrize(("text_layers", "n", "t"), [(12, 18, 6), (24, 30, 18)])
def test_the_rates_are_the_official_ones(text_layers, n, t):
    with torch.device("meta"):
        backbone = ErnieVil(ModelConfig(text_layers=text_layers), 10, 10)
        model = torch.nn.ModuleDict({"backbone": backbone, "head": torch.nn.Linear(3, 1)})
    exponents = {"text_embedding": n + 1, "region_embedding": n - t + 1, "text_pooler": 0, "visual_pooler": 0}
    exponents |= {f"text_layers.{depth}": n - depth for depth in range(t)}
    for k in range(6):
        exponents[f"co_attention.{k}"] = n - (t + 2 * k)
        exponents[f"text_layers.{t + k}"] = exponents[f"visual_layers.{k}"] = n - (t + 2 * k + 1)
    expected = dict.fromkeys(model.head.parameters(), 1.0)
    for name, exponent in exponents.items():
        expected |= dict.fromkeys(backbone.get_submodule(name).parameters(), 0.9**exponent)

    groups = build_optimizer(model, OptimizerConfig(name="adamax", layer_decay=0.9)).param_groups
    assert {weight: group["lr_scale"] for group in groups for weight in group["params"]} == expected
    assert all(bool(group["weight_decay"]) == (p.ndim > 1) for group in groups for p in group["params"])
    assert len(build_optimizer(model, OptimizerConfig(name="adamax")).param_groups) == 2


def test_a_model_without_depths_refuses_it():
    with pytest.raises(InputError, match="layer_decay"):
        build_optimizer(torch.nn.Linear(1, 1), OptimizerConfig(layer_decay=0.9))
