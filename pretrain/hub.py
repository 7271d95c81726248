"""Pretrained weights, from a folder or by their name on the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from pretrain.errors import InputError


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Report the many ways in which the hub's libraries fail to load `name` as bad input."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{name}: cannot load it as a folder or from the model hub: {cause}") from error


def quiet_transformers() -> ModuleType:
    """Import transformers, which takes seconds, without its progress bars and load reports."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers
