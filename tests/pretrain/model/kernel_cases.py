"""Checks of the attention kernel, for a GPU or, as a script, for Triton's interpreter.

The interpreter is chosen before Triton is first imported, so it needs a process of its own.
"""

import random
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from pretrain.model.triton_attention import packed_attention

HEADS = 2
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Case:
    """Views of fused projections, as the model makes them, whose filler rows hold NaN."""

    def __init__(self, queries, keys, width, filler, dtype, device):
        self.ends = [[0, *accumulate(lengths)] for lengths in (queries, keys)]
        self.sizes = [*(torch.tensor(ends, device=device) for ends in self.ends), max(queries), max(keys)]
        self.rows = []
        for ends, parts, extra in zip(self.ends, (3, 2), filler, strict=True):
            fused = torch.randn(ends[-1] + extra, parts, HEADS, width).to(device, dtype)
            fused[ends[-1] :] = torch.nan
            self.rows += fused.unbind(1)[-2:]
        self.gradient = self.rows.pop(0)

    def samples(self):
        for asking, asked in zip(*map(pairwise, self.ends), strict=True):
            yield slice(*asking), slice(*asked)

    def results(self, attend, dropout=0.0, seed=0):
        """The output and the three gradients."""
        torch.manual_seed(seed)
        rows = [part.detach().requires_grad_() for part in self.rows]
        output = attend(*rows, *self.sizes, dropout)
        return output, *torch.autograd.grad(output, rows, self.gradient)

    def masks(self, dropout, seed=0):
        """Each sample's [heads, queries, keys], read off the output for equal scores and one-hot values."""
        query, key, _ = map(torch.zeros_like, self.rows)
        places = torch.zeros(len(key), 1, 1, device=key.device)
        for _, asked in self.samples():
            places[asked, 0, 0] = torch.arange(asked.stop - asked.start, device=key.device)
        outputs = []
        for columns in torch.arange(128, device=key.device).split(key.shape[2]):
            torch.manual_seed(seed)
            outputs.append(packed_attention(query, key, key + (places == columns), *self.sizes, dropout))
        kept = torch.cat(outputs, 2).transpose(0, 1).cpu() > 0
        return [kept[:, asking, : asked.stop - asked.start] for asking, asked in self.samples()]

    def expected(self, dropout):
        rows = [part.cpu().double().requires_grad_() for part in self.rows]
        output = torch.zeros_like(rows[0])
        masks = self.masks(dropout) if dropout else None
        for number, (asking, asked) in enumerate(self.samples()):
            q, k, v = (
                part[span].transpose(0, 1) for part, span in zip(rows, (asking, asked, asked), strict=True)
            )
            if masks:
                attended = ((q @ k.mT / q.shape[2] ** 0.5).softmax(2) * masks[number] / (1 - dropout)) @ v
            else:
                attended = F.scaled_dot_product_attention(q, k, v)
            output[asking] = attended.transpose(0, 1)
        return output, *torch.autograd.grad(output, rows, self.gradient.cpu().double())


def check_against_torch(dtype, device, cases=None):
    rng = random.Random(0)
    shapes = [
        ([3, 0, 17, 1], [5, 9, 1, 32], 64, (150, 1)),  # a sample without queries; much filler
        ([128, 2], [37, 128], 128, (0, 0)),
        ([2, 20], [0, 65], 64, (3, 40)),  # a sample without keys
        *(
            (*([rng.randint(1, 64) for _ in range(3)] for _ in "qk"), width, (rng.randrange(20),) * 2)
            for width in (64, 128)
        ),
    ]
    # Then new tensors hold NaN, so that a row which is never written shows.
    torch.use_deterministic_algorithms(True)
    try:
        for shape in shapes[:cases]:
            case = Case(*shape, dtype, device)
            for dropout in (0.0, 0.25):
                results = case.results(packed_attention, dropout)
                assert results[0].is_contiguous()
                limit = TOLERANCES[dtype]
                for ours, theirs, side in zip(results, case.expected(dropout), (0, 0, 1, 1), strict=True):
                    scale = theirs.abs().max().item()
                    torch.testing.assert_close(ours.cpu().double(), theirs, rtol=0, atol=limit * scale)
                    assert not ours[case.ends[side][-1] :].any()
    finally:
        torch.use_deterministic_algorithms(False)


def check_dropout(dtype, device):
    case = Case([32, 32], [128, 128], 128, (0, 0), dtype, device)
    first, second = (torch.stack(case.masks(0.1, seed)).float() for seed in (0, 1))
    assert abs(first.mean() - 0.9) < 0.01
    # Independent masks agree in 0.9² + 0.1² of their places.
    shifts = [(0, 1), (1, 1), (2, 1), (2, 16), (3, 1), (3, 2), (3, 4), (3, 64)]
    for other in (second, *(first.roll(shift, axis) for axis, shift in shifts)):
        assert abs((first == other).float().mean() - 0.82) < 0.02

    def recomputed(*arguments):
        return checkpoint(packed_attention, *arguments, use_reentrant=False)

    case = Case([3, 5], [4, 2], 64, (1, 1), dtype, device)
    torch.testing.assert_close(
        case.results(recomputed, 0.5), case.results(packed_attention, 0.5), rtol=0, atol=0
    )


@torch._dynamo.config.patch(error_on_recompile=True)
def check_compiled(dtype, device):
    compiled = torch.compile(packed_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in ([4, 5], [8, 7], 64, (2, 4)), ([20, 2, 9], [6, 40, 3], 64, (5, 2)):
        case = Case(*shape, dtype, device)
        torch.testing.assert_close(
            case.results(compiled, 0.5), case.results(packed_attention, 0.5), rtol=0, atol=0
        )


if __name__ == "__main__":
    torch.manual_seed(0)
    check_against_torch(torch.float16, "cpu", cases=1)
    for check in (check_against_torch, check_dropout, check_compiled):
        check(torch.float32, "cpu")
    print("passed")
