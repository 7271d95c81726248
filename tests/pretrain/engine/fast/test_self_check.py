"""What the self-check must notice, and what it must let pass."""

from types import SimpleNamespace

import pytest
import torch

from pretrain.engine.fast.passes import PassResult
from pretrain.engine.fast.self_check import Mismatch, SelfCheck
from pretrain.model import attention


def check_of(module):
    one_pass = SimpleNamespace(task=SimpleNamespace(module=module), names=["late"], parameters={"w": None})
    return SelfCheck(one_pass, "bf16", SimpleNamespace(device=torch.device("cpu")))


@pytest.mark.parametrize("lost", [None, "queries", "keys", "values"])
def test_a_kernel_that_loses_one_gradient_fails_and_rounding_does_not(monkeypatch, lost):
    plain = attention.attend

    def attend(queries, keys, values, *rest):
        rows = {"queries": queries, "keys": keys, "values": values}
        if rest[-1]:
            rows = {name: each.detach() + 0 * each if name == lost else each for name, each in rows.items()}
            return plain(*(each.float() for each in rows.values()), *rest[:-1]).bfloat16()
        return plain(*rows.values(), *rest)

    monkeypatch.setattr(attention, "attend", attend)
    layer = attention.AttentionLayer(128, dropout=0.5)
    if lost:
        with pytest.raises(Mismatch, match=f"the gradient of attention's {lost}"):
            check_of(layer).compare_probes("attention_kernel", torch.bfloat16)
    else:
        check_of(layer).compare_probes("attention_kernel", torch.bfloat16)
    assert layer.training and layer.attention_kernel is False


def test_a_loss_over_other_targets_is_not_compared():
    def result(loss, targets):
        return PassResult(torch.tensor([[loss, 0.0, targets]]), [torch.ones(3)])

    check = check_of(torch.nn.Identity())
    check.compare(result(30, targets=3), result(20, targets=2))
    with pytest.raises(Mismatch, match="the loss late"):
        check.compare(result(30, targets=2), result(20, targets=2))
