"""The best validation so far, which decides the exported model and early stopping."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Best:
    step: int
    value: float
    validations_since: int = 0


def after_validation(best: Best | None, step: int, value: float) -> Best | None:
    if math.isfinite(value) and (best is None or value > best.value):
        return Best(step, value)
    return best and replace(best, validations_since=best.validations_since + 1)


def out_of_patience(best: Best | None, patience: int | None) -> bool:
    return bool(best and patience and best.validations_since >= patience)
