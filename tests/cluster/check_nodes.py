"""Two nodes with an sshd each, through `deepspeed --hostfile` and pdsh. Run by `make cluster-test`."""

import os
import shutil
import signal
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from pretrain.engine.run.status import read_status
from tests.cluster.hosts import ENVIRONMENT, call, host
from tests.pretrain.engine.helpers import ENDLESS, wait_for, wait_for_the_end_of
from tests.support import ROOT, losses_of, metrics_of

ADDRESSES = ["10.77.0.1", "10.77.0.2"]


def write_ssh_files(folder):
    for key in ("host_key", "user_key"):
        call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    (folder / "sshd_config").write_text(
        f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\nPidFile none\n"
        f"StrictModes no\nPasswordAuthentication no\nSetEnv HOME={folder} OMP_NUM_THREADS=1\n"
    )
    (folder / "known_hosts").write_text(f"{','.join(ADDRESSES)} {(folder / 'host_key.pub').read_text()}")
    # In place of ~/.ssh, which is not ours to touch.
    options = f"-F none -i {folder}/user_key -o UserKnownHostsFile={folder}/known_hosts"
    (folder / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} {options} "$@"\n')
    (folder / "ssh").chmod(0o755)
    (folder / "hostfile").write_text("".join(f"{address} slots=1\n" for address in ADDRESSES))
    Path("/run/sshd").mkdir(exist_ok=True)


@pytest.fixture
def cluster(tmp_path, recipe, shards):
    write_ssh_files(tmp_path)
    path, log = f"{tmp_path}{os.pathsep}{ENVIRONMENT['PATH']}", tmp_path / "log"
    with ExitStack() as stack:
        first, second = nodes = [stack.enter_context(host(name)) for name in ("first", "second")]
        first.call("ip", "link", "add", "wire", "type", "veth", "peer", "wire", "netns", second.network)
        daemons = []
        for node, address in zip(nodes, ADDRESSES, strict=True):
            node.call("ip", "address", "add", f"{address}/24", "dev", "wire")
            node.call("ip", "link", "set", "wire", "up")
            sshd = f"/usr/sbin/sshd -D -e -f {tmp_path}/sshd_config -o ListenAddress={address} &"
            daemons.append(stack.enter_context(node.running(sshd, tmp_path / "sshd.log")))
        wait_for(lambda: (tmp_path / "sshd.log").read_text().count("Server listening") == 2, seconds=60)

        def launch(*flags):
            """On the first node. What it leaves behind ends with that node."""
            [first_process] = psutil.Process(daemons[0].pid).children()
            command = ["nsenter", "--all", f"--target={first_process.pid}", f"--wd={ROOT}"]
            command += ["deepspeed", "--hostfile", tmp_path / "hostfile", "launch/pretrain.sh"]
            command += ["--recipe", recipe, "--data.shards", shards, "--out", tmp_path / "run", *flags]
            with log.open("w") as output:
                return psutil.Popen(
                    [*map(str, command)], env=ENVIRONMENT | {"PATH": path}, stdout=output, stderr=output
                )

        def python_processes():
            processes = [child for sshd in daemons for child in psutil.Process(sshd.pid).children(True)]
            return [process for process in processes if process.name().startswith(("python", "pt_"))]

        yield SimpleNamespace(launch=launch, log=log, second=second, python_processes=python_processes)


def wait_for_training(cluster, front):
    wait_for(lambda: "samples/s" in cluster.log.read_text() or front.poll() is not None)
    assert front.poll() is None, cluster.log.read_text()


def test_two_nodes_draw_the_curve_of_one(cluster, pretrained, tmp_path):
    front = cluster.launch("--train.zero_stage", 2)
    assert front.wait(900) == 0, cluster.log.read_text()
    assert "on 2 x cpu, ZeRO stage 2" in cluster.log.read_text()
    pairs = list(zip(losses_of(tmp_path / "run"), losses_of(pretrained), strict=True))
    difference = max(abs(ours - theirs) for ours, theirs in pairs)
    print(f"largest loss difference over {len(pairs)} steps: {difference:.1e}")
    assert difference < 1e-3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_ending_the_command_saves_and_leaves_nothing_on_either_node(cluster, tmp_path, number):
    front = cluster.launch(*ENDLESS, "--train.workers", 1)
    wait_for_training(cluster, front)
    processes = cluster.python_processes()
    front.children()[0].send_signal(number)
    front.wait(300)
    assert len(processes) == 6
    wait_for_the_end_of(processes)
    status = read_status(tmp_path / "run")
    assert (status.state, status.checkpoint_step) == ("interrupted", len(metrics_of(tmp_path / "run")))


def test_both_nodes_end_when_the_network_between_them_fails(cluster):
    front = cluster.launch(*ENDLESS)
    wait_for_training(cluster, front)
    processes = cluster.python_processes()
    cluster.second.call("ip", "link", "set", "wire", "down")
    cut = time.monotonic()
    wait_for_the_end_of(processes)
    print(f"all ranks and launchers had ended {time.monotonic() - cut:.0f} s after the cut")
    assert len(processes) == 4
    assert "rank 1 on second has died, is frozen or is cut off" in cluster.log.read_text()
