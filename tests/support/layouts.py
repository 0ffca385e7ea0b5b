"""A dualtrain command alone, on ranks, or on XLA replicas.

`single`, `ranks` and `xla` are forked, which is quick. The ranks have no launcher.
`python` and `tpu.sh` start as a user's do. `accelerate` and `torchrun` are forked, and start their ranks afresh.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.support.forks import ROOT, SEARCH_PATH, Fork

ENTRY = "tests.support.entry"
REPLICAS = {"single": 1, "ranks": 2, "xla": 8, "python": 1, "accelerate": 2, "torchrun": 2, "tpu.sh": 8}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def rank_variables(ranks, apart=True):
    """`apart` puts each on a machine of its own."""
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared["LOCAL_WORLD_SIZE"] = str(1 if apart else ranks)
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(0 if apart else rank)} for rank in range(ranks)]


def start(layout, *arguments, stdout, stderr, entry=ENTRY, replicas=None, env=(), cwd=None, apart=False):
    """The commands of `dualtrain *arguments`, each in a session of its own. `entry` is the module to run as dualtrain.

    They add to the files `stdout` and `stderr`.
    """
    arguments, replicas = [str(argument) for argument in arguments], replicas or REPLICAS[layout]
    variables = {"PYTHONPATH": SEARCH_PATH, "OMP_NUM_THREADS": "1", **dict(env)}
    if layout in ("xla", "tpu.sh"):
        variables |= {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": str(replicas)}
    if layout == "xla" and arguments[0] == "train":
        arguments.append("hardware.backend=xla")
    if layout in ("single", "ranks", "xla"):
        places = rank_variables(replicas, apart) if layout == "ranks" else [{}]
        return [Fork(entry, *arguments, stdout=stdout, stderr=stderr, cwd=cwd, env=variables | each) for each in places]
    if layout in ("accelerate", "torchrun"):
        command = *_launcher(layout, str(replicas)), "-m", entry, *arguments
        return [Fork(*command, stdout=stdout, stderr=stderr, cwd=cwd, env=variables)]
    command = [sys.executable, "-m", entry, *arguments]
    if layout == "tpu.sh":
        variables |= {"PYTHON": str(ROOT / "tests/support/python.sh"), "REAL_PYTHON": sys.executable, "ENTRY": entry}
        command = [str(ROOT / "launch/tpu.sh"), *arguments[1:]] if arguments[0] == "train" else command
    with open(stdout, "a") as out, open(stderr, "a") as err:
        options = {"env": os.environ | variables, "cwd": cwd, "stdout": out, "stderr": err}
        return [subprocess.Popen(command, start_new_session=True, **options)]


def _launcher(layout, replicas):
    if layout == "accelerate":
        options = ["--multi_gpu", "--num_processes", replicas, "--main_process_port", str(free_port())]
        return ["accelerate.commands.launch", *options]
    options = ["--nproc-per-node", replicas, "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return ["torch.distributed.run", *options]


def run(layout, *arguments, status=0, timeout=600, **options):
    """Wait for the command and check its exit status, unless `status` is None. Of ranks, the worst one's counts."""
    with tempfile.TemporaryDirectory() as folder:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
        commands = start(layout, *arguments, stdout=stdout, stderr=stderr, **options)
        try:
            code = max((command.wait(timeout) for command in commands), key=abs)
        except BaseException:
            for command in commands:
                with suppress(ProcessLookupError):
                    os.killpg(command.pid, signal.SIGKILL)
            raise
        done = subprocess.CompletedProcess(arguments, code, stdout.read_text(), stderr.read_text())
    assert status in (None, code), f"exit status {code}\n{done.stdout}\n{done.stderr}"
    return done


def finish(process, status=0, timeout=600):
    """Wait for a process whose output is piped, and check its exit status, unless `status` is None."""
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except BaseException:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        raise
    assert status in (None, process.returncode), f"exit status {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
