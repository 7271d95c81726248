#!/bin/sh
""":"
# Usage: deepspeed [launcher flags] launch/detector.sh --recipe RECIPE --data.annotations DIR ... --out RUN
# DeepSpeed runs its script with Python, so this file is valid as both: a shell stops at an exec below.
if [ -n "${LOCAL_RANK:-}" ]; then exec "${PYTHON:-python3}" -u "$0" "$@"; fi
exec deepspeed "$0" "$@"
":"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from pretrain.cli import main

    sys.exit(main(["train-detector", *sys.argv[1:]]))
