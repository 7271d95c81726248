"""DeepSpeed, imported so that it compiles nothing and logs to standard error. Import it from here."""

import sys
from contextlib import redirect_stdout

# Its logger binds to whatever standard output is at import, and that is where our results go.
with redirect_stdout(sys.stderr):
    import deepspeed

# On a CPU, it would spend minutes compiling an operator that only inference uses.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

__all__ = ["deepspeed"]
