"""Before the first step, every rank proves that it works on the same run."""

import socket
import time
from collections.abc import Mapping

from pretrain.common.errors import InputError, first_few
from pretrain.engine.ranks import Ranks
from pretrain.engine.run.lease import Lease

_NFS_LAG_SECONDS = 60


def check_same_view(view: Mapping[str, object], ranks: Ranks) -> None:
    """`view` is what this rank has read for itself, by the words that an error should use for it."""
    views = ranks.gather((_name(ranks), view))
    for subject, value in views[0][1].items():
        if others := [name for name, other in views if other.get(subject) != value]:
            raise InputError(
                f"{subject} differs between {views[0][0]} and {first_few(others)};"
                " every node needs the same files at the same paths"
            )


def check_same_folder(claim: Lease, timeout_seconds: float, ranks: Ranks) -> None:
    """Only a shared folder shows the token that the main rank has just written."""
    deadline = time.monotonic() + min(_NFS_LAG_SECONDS, timeout_seconds / 4)
    while not (visible := claim.is_visible()) and time.monotonic() < deadline:
        time.sleep(0.25)
    if blind := [name for name, sees in ranks.gather((_name(ranks), visible)) if not sees]:
        raise InputError(
            f"{claim.path.parent}: is another folder for {first_few(blind)} than for rank 0;"
            " --out must be on a file system that all nodes share"
        )


def _name(ranks: Ranks) -> str:
    return f"rank {ranks.rank} on {socket.gethostname()}"
