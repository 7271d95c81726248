"""Checking the arguments of a model's Python methods, and ranking its guesses."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Set
from numbers import Integral
from typing import Any, TypeVar

from torch import Tensor

from pretrain.common.errors import InputError
from pretrain.common.tensors import require_finite
from sgparse.safe_text import without_surrogates

T = TypeVar("T")


class WrongType(InputError, TypeError):
    """An argument is of a type that its method does not take."""

    def __init__(self, name: str, wanted: str, value: object) -> None:
        shown = f" ({value})" if isinstance(value, int | float) else ""
        super().__init__(f"the {name} must be {wanted}, not {type(value).__name__}{shown}")


def is_list(argument: object) -> bool:
    """Whether `argument` holds items in an order, as a tuple, a generator or a column of pandas does too."""
    return isinstance(argument, Iterable) and not isinstance(argument, str | bytes | Mapping | Set)


def listed(argument: Any, name: str, check: Callable[[Any, str], T]) -> list[T]:
    """The items of a list, or the one that stands in its place, each through `check`."""
    if is_list(argument):
        return [check(item, f"{name} at index {place}") for place, item in enumerate(argument)]
    return [check(argument, name)]


def checked_text(text: object, role: str) -> str:
    if not isinstance(text, str):
        raise WrongType(role, "a string", text)
    if not text.strip():
        raise InputError(f"the {role} is empty")
    return without_surrogates(text)


def likeliest(logits: Tensor, name_of: Callable[[int], str], top: int) -> dict[str, float]:
    """The `top` names of the highest logits, best first, each with its share of the softmax."""
    if not isinstance(top, Integral):
        raise WrongType("argument top", "a whole number", top)
    if top < 1:
        raise InputError(f"top must be at least 1, not {top}")
    shares, numbers = require_finite(logits).float().softmax(0).topk(min(int(top), len(logits)))
    guesses = Counter[str]()
    for number, share in zip(numbers.tolist(), shares.tolist(), strict=True):
        guesses[name_of(number)] += share  # two tokens may be spelt alike
    return dict(guesses.most_common())
