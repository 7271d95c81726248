"""What the commands that run a model share: the ranks that a launcher may have started."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pretrain.engine.ranks import Ranks


def ranks_if_launched() -> AbstractContextManager["Ranks"]:
    """A lone process needs no DeepSpeed, which takes seconds to import."""
    if "RANK" in os.environ:
        from pretrain.engine.launcher import joined_ranks

        return joined_ranks()
    from pretrain.engine.ranks import Ranks

    return nullcontext(Ranks.alone())
