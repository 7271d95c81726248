"""Building the null GPU's library, and the environment in which a process finds it in place of a GPU."""

import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
from functools import cache
from pathlib import Path

from filelock import FileLock

_SOURCES = Path(__file__).with_name("csrc")
_CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "scenevil" / "null-gpu"
_NAME = "libcuda.so.1"


def _header_folders() -> list[Path]:
    """The wheels of CUDA 13 and of Triton bring all the headers, so no toolkit is needed."""
    folders = []
    for package, inside in [("nvidia", "cu13/include"), ("triton", "backends/nvidia/include")]:
        spec = importlib.util.find_spec(package)
        roots = spec.submodule_search_locations or [] if spec else []
        folders += [Path(root, inside) for root in roots if Path(root, inside).is_dir()][:1]
    return folders


def why_unavailable() -> str | None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the null GPU needs Linux on x86-64"
    if not shutil.which("gcc") or len(_header_folders()) < 2:
        return "the null GPU needs gcc, and torch's wheel for CUDA 13"
    return None


@cache
def _built() -> Path:
    if reason := why_unavailable():
        raise RuntimeError(reason)
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir())))
    library = _CACHE / digest.hexdigest()[:16] / _NAME
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_name("lock")):
        if not library.exists():
            temporary = library.with_name("draft")
            flags = ["-O1", "-shared", "-fPIC", f"-Wl,-soname,{_NAME},-Bsymbolic", "-o", temporary]
            includes = [f"-I{folder}" for folder in _header_folders()]
            subprocess.run(["gcc", *flags, *includes, *_SOURCES.glob("*.c")], check=True)
            temporary.rename(library)
    return library


def environment(gpus: int = 1, capability: int = 90) -> dict[str, str]:
    """The variables to add for a process that is to see `gpus` null GPUs."""
    return {
        "LD_PRELOAD": str(_built()),
        "NULL_GPU_COUNT": str(gpus),
        "NULL_GPU_CAPABILITY": str(capability),
        "DS_ACCELERATOR": "cuda",
        "TRITON_LIBCUDA_PATH": str(_built().parent),
        # What is tuned on these timings must never reach a real GPU's caches.
        "TRITON_CACHE_DIR": str(_CACHE / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(_CACHE / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",
        "TORCH_NCCL_ENABLE_MONITORING": "0",
    }
