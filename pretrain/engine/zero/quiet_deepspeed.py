"""DeepSpeed, imported so that it compiles nothing and logs to standard error. Import it from here."""

import sys
import warnings
from contextlib import redirect_stdout

# Its logger binds to whatever standard output is at import, and that is where our results go.
with redirect_stdout(sys.stderr):
    import deepspeed

# We use none of its operators. Probing for them prints to standard output, and on a CPU it would then spend
# minutes compiling one.
deepspeed.ops.__compatible_ops__ = {}

# It calls collectives by names that torch is retiring, which our users can do nothing about.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)

# ZeRO keeps weights in buffers of its own, so cuDNN copies a GRU's few megabytes at each call. The cure that
# torch suggests would move the weights out of those buffers, and they would no longer be updated.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk", UserWarning)

__all__ = ["deepspeed"]
