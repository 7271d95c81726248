"""The Slurm files under a real Slurm of one node, on loopback. Run by `make cluster-test`."""

import shutil
import sys

import pytest
import yaml

from benchmarks.support.jobs import Job
from pretrain.engine.run.checkpoints import checkpoint_of, list_checkpoints
from pretrain.engine.run.status import read_status
from tests.cluster.hosts import call, host
from tests.pretrain.engine.helpers import ENDLESS, wait_for
from tests.support import ROOT, losses_of, metrics_of, write_questions

# Three devices pose as GPUs. Slurm grants them like real ones; DS_ACCELERATOR keeps the ranks on the CPU.
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={0}/munge.socket,cred_expire=15
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
MessageTimeout=60
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=48 RealMemory=400000 Gres=gpu:3
PartitionName=all Nodes=ALL Default=YES State=UP
"""
DAEMONS = """
# Slurm takes a host with no address but 127.0.0.1 for one without IPv4.
ip address add 127.0.0.2/8 dev lo
munged --foreground --force --key-file={0}/munge.key --socket={0}/munge.socket \
    --pid-file={0}/munge.pid --seed-file={0}/munge.seed &
while [ ! -S {0}/munge.socket ]; do sleep 0.1; done
slurmctld -D &
slurmd -D &
"""


class Slurm:
    def __init__(self, node, folder):
        self.node, self.folder = node, folder

    def __call__(self, *command):
        return self.node.call(*command, SLURM_CONF=str(self.folder / "slurm.conf"), PYTHON=sys.executable)

    def submit(self, script, gpus, *flags):
        options = ["--parsable", "--nodes=1", f"--gpus-per-node={gpus}", f"--chdir={self.folder}"]
        self.job = self("sbatch", *options, ROOT / "launch" / script, *flags)

    def field(self, name):
        return self("scontrol", "show", "job", self.job).partition(f" {name}=")[2].split()[0]

    def has_ended(self):
        return self.field("JobState") not in ("PENDING", "RUNNING", "COMPLETING")

    def log(self):
        path = self.folder / f"slurm-{self.job}.out"
        return path.read_text() if path.exists() else ""

    def wait_until(self, condition):
        wait_for(lambda: condition() or self.has_ended(), pause=1)
        assert condition(), self.log()


@pytest.fixture(scope="module")
def small_disk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    call("mount", "-t", "tmpfs", "-o", "size=700k", "tmpfs", folder)
    yield folder
    call("umount", "--lazy", folder)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory, small_disk):
    """It starts after the disk is mounted, or its jobs would not see that."""
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIG.format(folder))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null,/dev/zero,/dev/full\n")
    call("mungekey", "--create", f"--keyfile={folder}/munge.key")
    settings = {"SLURM_CONF": str(folder / "slurm.conf")}
    with host("localhost") as node, node.running(DAEMONS.format(folder), folder / "daemons.log", **settings):
        wait_for(lambda: "slurmd started on" in (folder / "daemons.log").read_text(), seconds=60)
        yield Slurm(node, folder)


@pytest.mark.parametrize(
    ("request_", "own_file", "cores"),
    [
        ("--gres=gpu:2", False, 12),
        ("--gpus-per-node=2 --cpus-per-gpu=5 --mem=1G --export=PATH,PYTHON,SLURM_CONF", False, 5),
        ("--gpus-per-node=2 --gpus-per-task=1 --ntasks-per-node=2", False, 12),
        ("--gpus-per-task=1 --ntasks-per-node=2 --cpus-per-task=7", True, 7),
        ("--gres=gpu:2 --ntasks=1 --cpus-per-task=8", True, 4),
    ],
)
def test_each_way_of_asking_gives_a_rank_per_gpu_that_sees_them_all(
    slurm, tmp_path, request_, own_file, cores
):
    """In the place of Python, a script starts ranks that only say what they were given."""
    rank = "echo rank $RANK of $WORLD_SIZE sees $CUDA_VISIBLE_DEVICES with $SLURM_CPUS_PER_TASK cores"
    python = tmp_path / "python"
    python.write_text(
        f"#!{sys.executable}\nimport sys\nsys.path.insert(0, {str(ROOT)!r})\n"
        f"from pretrain.engine.cluster.slurm import _srun\nsys.exit(_srun(['sh', '-c', {rank!r}]))"
    )
    python.chmod(0o755)
    script = python if own_file else ROOT / "launch/pretrain.sbatch"
    options = ["--parsable", "--nodes=1", f"--chdir={slurm.folder}", *request_.split()]
    slurm.job = slurm("env", f"PYTHON={python}", "sbatch", *options, script)
    slurm.wait_until(slurm.has_ended)
    assert sorted(slurm.log().splitlines()) == [f"rank {n} of 2 sees 0,1 with {cores} cores" for n in (0, 1)]


def test_a_job_saves_before_its_time_is_up_requeues_itself_and_finishes(slurm, recipe, shards, tmp_path):
    def set_steps(steps):
        settings = yaml.safe_load(recipe.read_text())
        settings["train"]["steps"] = steps
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(settings))

    run, flags = tmp_path / "run", ["--recipe", tmp_path / "recipe.yaml", "--data.shards", shards]
    set_steps(10**6)
    slurm.submit("pretrain.sbatch", 2, *flags, "--out", run)
    slurm.wait_until(lambda: "samples/s" in slurm.log())
    slurm("scontrol", "update", f"JobId={slurm.job}", "TimeLimit=5")  # so that Slurm's warning is due
    slurm.wait_until(lambda: slurm.field("Restarts") == "1")
    steps = read_status(run).checkpoint_step + 5
    set_steps(steps)
    slurm("scontrol", "update", f"JobId={slurm.job}", "TimeLimit=60")
    slurm.wait_until(slurm.has_ended)

    assert (slurm.field("JobState"), slurm.field("Restarts")) == ("COMPLETED", "1"), slurm.log()
    assert "stopped by SIGUSR1" in slurm.log() and slurm.log().count("on 2 x cpu") == 2
    assert read_status(run).state == "finished" and not list(slurm.folder.glob("slurm-*.json"))
    Job(["train", *flags, "--out", tmp_path / "unbroken"], 2).finish()
    assert losses_of(run) == losses_of(tmp_path / "unbroken")
    print(f"requeued after step {steps - 5}; all {steps} losses equal the unbroken run's")


def test_a_job_on_a_full_disk_gives_up_and_its_checkpoint_resumes(
    slurm, recipe, shards, pretrained, small_disk
):
    run = small_disk / "run"
    shutil.copytree(pretrained, run, ignore=shutil.ignore_patterns("model", "step-00000006"))
    flags = ["--recipe", recipe, "--data.shards", shards, "--train.max_failed_attempts", 2]
    slurm.submit("pretrain.sbatch", 1, *flags, "--out", run)
    slurm.wait_until(slurm.has_ended)

    assert (slurm.field("JobState"), slurm.field("Restarts")) == ("FAILED", "1"), slurm.log()
    assert slurm.log().count("could not be saved: No space left on device") == 2
    assert "2 attempts in a row saved no new checkpoint" in slurm.log() and "Traceback" not in slurm.log()
    assert list_checkpoints(run) == [checkpoint_of(run, 3)]
    call("mount", "-o", "remount,size=10m", small_disk)
    Job(["train", *flags, "--out", run]).finish()
    assert losses_of(run) == losses_of(pretrained)


def test_a_cancelled_fine_tuning_job_saves_and_stays_cancelled(slurm, shards, pretrained, tmp_path):
    questions, annotations = write_questions(tmp_path, 20)
    flags = ["--recipe", "ernie-vil-tiny", "--init", pretrained / "model", "--data.shards", shards]
    flags += ["--data.questions", questions, "--data.annotations", annotations, "--data.min_answer_count", 1]
    slurm.submit("finetune.sbatch", 2, *flags, *ENDLESS, "--train.batch_size", 8, "--out", tmp_path / "run")
    slurm.wait_until(lambda: "samples/s" in slurm.log())
    slurm("scancel", slurm.job)
    slurm.wait_until(slurm.has_ended)

    assert (slurm.field("JobState"), slurm.field("Restarts")) == ("CANCELLED", "0"), slurm.log()
    status = read_status(tmp_path / "run")
    assert (status.state, status.checkpoint_step) == ("interrupted", len(metrics_of(tmp_path / "run")))
