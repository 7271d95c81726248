"""Build the attention kernels for a GPU that need not be there, and report what limits their occupancy."""

import re
import subprocess
import tempfile
from typing import Any

import triton

from pretrain.common.commandline import Parser, positive_int, print_result
from pretrain.model import triton_attention

KERNELS = {"forward": triton_attention.forward_kernel, "backward": triton_attention.backward_kernel}

_ARGUMENT_TYPES = {("offsets", "seed"): "*i64", ("stride", "rows"): "i32", "dropout": "fp32", "sums": "*fp32"}
# Of a multiprocessor. Registers are granted by eights, and the driver takes 1 KiB of shared memory a block.
_REGISTERS, _SHARED_BYTES = 65_536, {80: 164 * 1024, 86: 100 * 1024, 89: 100 * 1024, 90: 228 * 1024}


def build(kernel: Any, architecture: int, width: int, dtype: str = "bf16", dropout: bool = True) -> Any:
    """Compile a kernel as a launch on aligned rows would."""
    constants = {"WIDTH": width} | ({} if dropout else {"seed": None})
    signature = {
        name: next((kind for ending, kind in _ARGUMENT_TYPES.items() if name.endswith(ending)), f"*{dtype}")
        for name in kernel.arg_names
    } | dict.fromkeys(constants, "constexpr")
    aligned = {
        (number,): [["tt.divisibility", 16]]
        for number, (name, kind) in enumerate(signature.items())
        if kind in (f"*{dtype}", "*fp32") or name.endswith("stride")
    }
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    return triton.compile(source, target, triton_attention.LAUNCH_OPTIONS)


def resources_of(built: Any) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    warps, shared = built.metadata.num_warps, built.metadata.shared
    by_registers = _REGISTERS // (32 * warps * (registers + -registers % 8))
    return {
        "registers": registers,
        "spilled_bytes": stack,
        "shared_bytes": shared,
        "warps": warps,
        "blocks_per_multiprocessor": min(
            by_registers, _SHARED_BYTES[built.metadata.target.arch] // (shared + 1024)
        ),
    }


def main() -> None:
    parser = Parser("python -m benchmarks.kernel", __doc__)
    parser.add_argument("--architecture", type=positive_int, choices=list(_SHARED_BYTES), default=90)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    result = {
        f"{name}_{width}": resources_of(build(kernel, options.architecture, width))
        for name, kernel in KERNELS.items()
        for width in triton_attention.HEAD_WIDTHS
    }
    print_result(result, options.json)


if __name__ == "__main__":
    main()
