import os
import re
import socket
import sys
from contextlib import ExitStack

import pytest
import torch

from pretrain.common import environment as module
from pretrain.common.devices import own_device
from pretrain.common.environment import OPENMP_WAIT_SETTINGS, Launch, reserved_port
from pretrain.common.errors import CommandError, InputError
from pretrain.engine.ranks import worker_count
from pretrain.engine.zero.flops import published_peak
from tests.support import run_process


@pytest.fixture
def environment(monkeypatch, tmp_path):
    monkeypatch.setattr(module, "_CGROUP", tmp_path)

    def replace(text):
        monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in text.split()))

    return replace


@pytest.mark.parametrize(
    ("variables", "training", "sharding"),
    [
        ("", Launch(), Launch()),
        ("RANK=3 WORLD_SIZE=8", Launch(), Launch()),
        ("RANK= WORLD_SIZE= LOCAL_RANK=", Launch(), Launch()),
        ("RANK=3 WORLD_SIZE=8 MASTER_ADDR=first", Launch(3, 8, 0, 1, True), Launch()),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_SIZE=4", *[Launch(5, 8, 1, 4, True)] * 2),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", *[Launch(5, 8, 1, 2, True)] * 2),
    ],
)
def test_only_a_launcher_makes_a_process_one_of_several(environment, variables, training, sharding):
    environment(variables)
    assert (Launch.from_environment(), Launch.from_environment(meeting=False)) == (training, sharding)


@pytest.mark.parametrize(
    ("variables", "visible", "quota", "cores"),
    [
        ("", 96, "max 100000", 12),
        ("", 96, "3200000 100000", 4),
        ("", 2, "max 100000", 1),
        ("SLURM_CPUS_ON_NODE=48", 128, "max 100000", 6),
        ("SLURM_CPUS_ON_NODE=48", 6, "max 100000", 6),
    ],
)
def test_eight_ranks_share_the_granted_cores(environment, monkeypatch, variables, visible, quota, cores):
    environment(variables)
    (module._CGROUP / "cpu.max").write_text(quota)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(visible), raising=False)
    assert Launch(local_count=8).cores() == cores


@pytest.mark.parametrize(("quota", "cores"), [(-1, 12), (3200000, 4), (50000, 1)])
def test_the_limit_of_cgroup_v1_counts_too(environment, monkeypatch, tmp_path, quota, cores):
    environment("")
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu/cpu.cfs_quota_us").write_text(f"{quota}\n")
    (tmp_path / "cpu/cpu.cfs_period_us").write_text("100000\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96), raising=False)
    assert Launch(local_count=8).cores() == cores


@pytest.mark.parametrize(
    ("variables", "found"), [("SLURM_GPUS_ON_NODE=8", 0), ("SLURM_JOB_GPUS=0", 0), ("", 1)]
)
def test_a_job_with_a_gpu_takes_the_cpu_only_when_told_to(environment, monkeypatch, variables, found):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: found)
    environment(variables)
    with pytest.raises(CommandError, match=r"has a GPU, but .* driver 580 .* DS_ACCELERATOR=cpu"):
        own_device()
    environment(f"{variables} DS_ACCELERATOR=cpu")
    assert own_device().type == "cpu"


def test_ranks_that_slurm_bound_to_one_gpu_each_are_told_what_to_use(environment, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    environment("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 SLURM_GPUS_ON_NODE=2")
    with pytest.raises(InputError, match="--gpus-per-node"):
        own_device()


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        *[("NVIDIA A100-SXM4-80GB", 312), ("NVIDIA A100 80GB PCIe", 312), ("Tesla V100-SXM2-16GB", 125)],
        *[("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA B200", 2250)],
        *[("NVIDIA RTX A1000", None), ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None), ("NVIDIA GB200", None)],
    ],
)
def test_only_a_whole_known_gpu_has_a_published_peak(monkeypatch, name, peak):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert published_peak(torch.device("cuda"), "bf16") == peak


@pytest.mark.parametrize(("granted", "workers"), [(8, 1), (48, 5), (96, 11), (224, 12)])
def test_a_gpus_loader_workers_are_its_spare_cores(environment, monkeypatch, granted, workers):
    environment(f"RANK=0 WORLD_SIZE=8 LOCAL_RANK=0 LOCAL_SIZE=8 SLURM_CPUS_ON_NODE={granted}")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(224), raising=False)
    assert (worker_count(None, on_gpu=True), worker_count(None, on_gpu=False)) == (workers, 0)


def test_a_reserved_port_goes_to_no_other_server_or_connection():
    with ExitStack() as stack:
        reserved = {stack.enter_context(reserved_port()) for _ in range(200)}
        for _ in range(1000):
            with (
                socket.create_server(("127.0.0.1", 0)) as server,
                socket.create_connection(server.getsockname()) as client,
            ):
                assert not reserved & {server.getsockname()[1], client.getsockname()[1]}


@pytest.mark.parametrize("use_libuv", [True, False])
def test_rank_0_can_listen_on_a_reserved_port(master_port, use_libuv):
    server = torch.distributed.TCPStore("127.0.0.1", master_port, is_master=True, use_libuv=use_libuv)
    server.set("key", "value")
    assert torch.distributed.TCPStore("127.0.0.1", master_port).get("key") == b"value"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads libgomp's report")
@pytest.mark.parametrize(
    ("command", "own_setting", "spins"),
    [
        (["-m", "pretrain", "train"], {}, 1000),
        (["launch/finetune.sh"], {}, 1000),
        (["launch/pretrain.sh"], {"GOMP_SPINCOUNT": "77"}, 77),
    ],
)
def test_openmp_does_not_spin_unless_the_user_says_so(command, own_setting, spins, monkeypatch, tmp_path):
    for name in OPENMP_WAIT_SETTINGS:
        monkeypatch.delenv(name, raising=False)
    recipe = "retrieval-tiny" if "finetune" in command[0] else "tiny"
    flags = [f"--recipe={recipe}", f"--data.shards={tmp_path}", f"--out={tmp_path / 'run'}"]
    done = run_process("python", *command, *flags, check=False, OMP_DISPLAY_ENV="VERBOSE", **own_setting)
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", done.err)) == {str(spins)}
