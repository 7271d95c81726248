"""Pretrained weights, from a folder or by their name on the Hugging Face hub."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import huggingface_hub

from pretrain.common.errors import InputError, first_line

MODEL_FILES = ("config.json", "model.safetensors")


def weights_folder(name: str, files: Sequence[str] = MODEL_FILES, *, newest: bool = False) -> Path:
    """The folder `name`, or the cache's folder with these `files` of the hub's model `name`.

    Files are fetched by name, as many mirrors cannot list a repository. Cached ones need no network:
    with `newest` the hub is asked all the same, and the cache serves if it does not answer.
    """
    if Path(name).is_dir():
        return Path(name)
    with loading(name):
        cached = not newest and all(is_cached(name, file) for file in files)
        first = huggingface_hub.hf_hub_download(name, files[0], local_files_only=cached)
        folder = Path(first).parent
        for file in files[1:]:  # the folder is named after its commit, which all files must share
            huggingface_hub.hf_hub_download(name, file, revision=folder.name, local_files_only=cached)
    return folder


def is_hub_name(name: str | Path) -> bool:
    """Like `owner/model`, unless `owner` is a folder here: no stranger's model is taken for `run/model`."""
    path = Path(name)
    return len(path.parts) == 2 and not path.parent.exists() and not str(name).startswith(".")


def is_cached(name: str, *files: str) -> bool:
    """Whether the cache holds any of these files of the hub's model `name`."""
    return _could_be_on_hub(name) and any(
        isinstance(huggingface_hub.try_to_load_from_cache(name, file), str) for file in files
    )


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Report the many ways in which the hub's libraries fail to load `name` as bad input."""
    if Path(name).is_file():
        raise InputError(f"{name}: is a file; give the model's folder, or its name on the model hub")
    if not Path(name).is_dir() and not _could_be_on_hub(name):
        raise InputError(f"{name}: No such file or folder")
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        is_folder = Path(name).is_dir()
        problem = "cannot load it" if is_folder else "No such folder, and cannot load it from the model hub"
        raise InputError(f"{name}: {problem}: {first_line(error)}") from error


def _could_be_on_hub(name: str) -> bool:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


def quiet_transformers() -> ModuleType:
    """Import transformers, which takes seconds, without its progress bars and load reports."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers
