"""The two ends of asking a model about one photograph: the text that goes in, and the guesses."""

from collections import Counter
from collections.abc import Callable

from torch import Tensor

from pretrain.errors import InputError


def checked_text(text: str, role: str) -> str:
    if not text.strip():
        raise InputError(f"the {role} is empty")
    return text.encode(errors="replace").decode()  # the tokenizer refuses lone surrogates


def likeliest(logits: Tensor, name_of: Callable[[int], str], top: int) -> dict[str, float]:
    """The `top` names of the highest logits, best first, each with its share of the softmax."""
    if top < 1:
        raise InputError(f"top must be at least 1, not {top}")
    shares, numbers = logits.float().softmax(0).topk(min(top, len(logits)))
    guesses = Counter[str]()
    for number, share in zip(numbers.tolist(), shares.tolist(), strict=True):
        guesses[name_of(number)] += share  # two tokens may be spelt alike
    return dict(guesses.most_common())
