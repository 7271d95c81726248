"""Machines for tests: namespaces of their own for the network, the processes and the host name."""

import os
import subprocess
from contextlib import contextmanager

from tests.support import BIN, ROOT

ENVIRONMENT = {
    "PATH": os.pathsep.join([str(BIN), os.environ["PATH"], "/usr/sbin"]),
    "PYTHONPATH": str(ROOT),
    "DS_ACCELERATOR": "cpu",
    "OMP_NUM_THREADS": "1",
}


def call(*command, **environment):
    arguments = [str(part) for part in command]
    done = subprocess.run(arguments, capture_output=True, text=True, cwd=ROOT, env=ENVIRONMENT | environment)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout.strip()


class Host:
    def __init__(self, name):
        self.name, self.network = name, f"scenevil-{os.getpid()}-{name}"
        self.enter = ["nsenter", f"--net=/run/netns/{self.network}"]

    def call(self, *command, **environment):
        return call(*self.enter, *command, **environment)

    @contextmanager
    def running(self, script, log, **environment):
        """Whatever `script` starts sees no other process of this machine, and ends with the block."""
        isolated = ["unshare", "--pid", "--uts", "--mount-proc", "--kill-child"]
        command = [*self.enter, *isolated, "sh", "-c", f"hostname {self.name}\n{script}\nwait"]
        with log.open("a") as output:
            process = subprocess.Popen(
                command, cwd=ROOT, env=ENVIRONMENT | environment, stdout=output, stderr=output
            )
        try:
            yield process
        finally:
            process.kill()
            process.wait()


@contextmanager
def host(name):
    made = Host(name)
    call("ip", "netns", "add", made.network)
    try:
        made.call("ip", "link", "set", "lo", "up")
        yield made
    finally:
        call("ip", "netns", "delete", made.network)
