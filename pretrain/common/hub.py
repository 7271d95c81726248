"""Pretrained weights, from a folder or by their name on the Hugging Face hub."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import ModuleType

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import EntryNotFoundError

from pretrain.common.errors import InputError, first_line

log = logging.getLogger(__name__)

MODEL_FILES = ("config.json", "model.safetensors")
TRAINING_IMAGES_FILE = "training_images.npz"
"""The one file that a model may lack."""

# The manual's names for a run's folder, and other usual ones. HF_ENDPOINT may be a mirror of the public hub.
_RUN_FOLDER = re.compile(
    r"run|out|exp|demo|test|results|checkpoint|ckpt|train|tun(ed|ing)|stage|in-domain|sbu|bert|ernie"
    r"|vqa|grounding|retrieval|vcr|detector|tiny|small|base|large",
    re.IGNORECASE,
)


def weights_folder(name: str, files: Sequence[str] = MODEL_FILES, *, newest: bool = False) -> Path:
    """Return the folder `name`, or else the cache's folder with these `files` of the hub's model `name`.

    Files are fetched by name, as many mirrors cannot list a repository. Cached ones need no network:
    with `newest` the hub is asked all the same, and the cache serves if it does not answer.
    """
    if Path(name).is_dir():
        return Path(name)
    with loading(name):
        if (cached := _cached_folder(name, files)) and not newest:
            return cached
        try:
            folder = Path(huggingface_hub.hf_hub_download(name, files[0])).parent
            for file in files[1:]:  # the folder is named after its commit, which all files must share
                with suppress(EntryNotFoundError) if file == TRAINING_IMAGES_FILE else nullcontext():
                    huggingface_hub.hf_hub_download(name, file, revision=folder.name)
        except Exception as error:  # of the hub's library, or of those under it
            if not cached:
                raise
            log.warning("%s: using the cached upload %.8s: %s", name, cached.name, first_line(error))
            return cached
    return folder


def _cached_folder(name: str, files: Sequence[str]) -> Path | None:
    """The latest cached upload that has `files`. The newest may lack some, if its download broke off."""
    if not _could_be_on_hub(name):
        return None
    repository = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    needed = [file for file in files if file != TRAINING_IMAGES_FILE]
    whole = [
        path for path in repository.glob("snapshots/*") if all((path / file).exists() for file in needed)
    ]
    main = huggingface_hub.try_to_load_from_cache(name, files[0])
    return max(whole, key=lambda path: (str(path / files[0]) == main, path.stat().st_mtime), default=None)


def is_hub_name(name: str | Path) -> bool:
    """Whether `name` is like `owner/name`, and no folder `owner` is here.

    A run's export, typed in the wrong folder, must not fetch a stranger's model. So `OWNER/model` is a path
    unless it is cached, or HF_ENDPOINT names a hub of one's own and OWNER is not called like a run.
    """
    path = Path(name)
    if len(path.parts) != 2 or path.parent.exists() or str(name).startswith("."):
        return False
    is_own_hub = constants.ENDPOINT != "https://huggingface.co"
    is_like_a_run = path.name == "model" and (not is_own_hub or bool(_RUN_FOLDER.search(path.parts[0])))
    return not is_like_a_run or is_cached(str(name), *MODEL_FILES)


def is_cached(name: str, *files: str) -> bool:
    """Whether the cache holds any of these files of the hub's model `name`."""
    return any(_cached_folder(name, [file]) for file in files)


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
