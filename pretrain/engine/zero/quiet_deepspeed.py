"""DeepSpeed, imported so that it compiles nothing and logs to standard error. Import it from here."""

import sys
import warnings
from contextlib import redirect_stdout

# Its logger binds to whatever standard output is at import, and that is where our results go.
with redirect_stdout(sys.stderr):
    import deepspeed

# On a CPU, it would spend minutes compiling an operator that only inference uses.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

# It calls collectives by names that torch is retiring, which our users can do nothing about.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)

__all__ = ["deepspeed"]
