import pytest
import torch

from tests.support import needs_gpu, run_process

triton = pytest.importorskip("triton")

from benchmarks.kernel import KERNELS, build, resources_of  # noqa: E402
from pretrain.model import triton_attention  # noqa: E402
from tests.pretrain.model import kernel_cases  # noqa: E402

pytestmark = pytest.mark.slow

# The least that a block may have on a GPU with bf16, which is on sm_86 and sm_89.
SHARED_MEMORY = 99 * 1024


def test_in_the_interpreter_it_equals_torch_and_can_be_recomputed_and_compiled():
    done = run_process("python", "-m", kernel_cases.__name__, TRITON_INTERPRET="1", OMP_NUM_THREADS="1")
    assert done.out == "passed\n"


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
@pytest.mark.parametrize(
    ("architecture", "width", "dtype", "drops"),
    [(80, 128, "bf16", True), (90, 128, "bf16", True), (90, 64, "fp16", False)],
)
def test_it_builds_and_four_blocks_fit_an_h100s_multiprocessor(kernel, architecture, width, dtype, drops):
    built = build(kernel, architecture, width, dtype, drops)
    resources = resources_of(built)
    assert resources["spilled_bytes"] == 0
    assert resources["blocks_per_multiprocessor"] >= (4 if architecture == 90 else 3)
    assert built.metadata.shared <= SHARED_MEMORY
    assert "mma" in built.asm["ptx"]
    assert "ld.global.v4" in built.asm["ptx"]


@pytest.mark.parametrize(
    "shape",
    [
        (32, 9, 9, torch.float16),
        (64, 129, 9, torch.float16),
        (64, 9, 129, torch.float16),
        (64, 9, 9, torch.float32),
    ],
)
def test_other_shapes_are_refused(shape):
    width, max_queries, max_keys, dtype = shape
    assert triton_attention.supports(128, 128, 128, torch.bfloat16)
    assert not triton_attention.supports(*shape)
    rows, offsets = torch.zeros(9, 2, width, dtype=dtype), torch.tensor([0, 9])
    with pytest.raises(ValueError, match="no kernel"):
        triton_attention.packed_attention(rows, rows, rows, offsets, offsets, max_queries, max_keys, 0.0)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "check", [kernel_cases.check_against_torch, kernel_cases.check_dropout, kernel_cases.check_compiled]
)
def test_on_a_gpu(check, dtype):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs sm_80 or later")
    torch.compiler.reset()
    check(dtype, "cuda")


@needs_gpu
def test_each_replay_of_a_graph_drops_other_weights():
    case = kernel_cases.Case([9, 20], [37, 11], 64, (3, 3), torch.float16, "cuda")
    triton_attention.packed_attention(*case.rows, *case.sizes, 0.5)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = triton_attention.packed_attention(*case.rows, *case.sizes, 0.5)
    outputs = []
    for seed in (0, None, 0):
        if seed is not None:
            torch.manual_seed(seed)
        graph.replay()
        outputs.append(output.clone())
    assert torch.equal(outputs[0], outputs[2])
    assert not torch.equal(outputs[0], outputs[1])
