import pytest

from benchmarks.support.jobs import Job
from tests.support import Outcome


@pytest.fixture
def start(recipe, shards):
    """Start real ranks of `vil-pretrain train`. None outlives the test."""
    jobs = []

    def start(out, *flags, ranks=1, data=shards, **options):
        arguments = ["train", "--recipe", recipe, "--data.shards", data, "--out", out, *flags]
        jobs.append(Job(arguments, ranks, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


@pytest.fixture
def train(start):
    def train(*arguments, **options):
        job = start(*arguments, **options)
        return Outcome(job.wait()[0], job.out(), job.err())

    return train


@pytest.fixture
def train_here(vil_pretrain, recipe, shards):
    """In this process, for what ends before the ranks are joined."""
    return lambda out, *flags, data=shards: vil_pretrain(
        "train", "--recipe", recipe, "--data.shards", data, "--out", out, *flags
    )
