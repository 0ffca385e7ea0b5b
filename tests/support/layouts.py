"""A dualtrain command as a user starts it: alone, on ranks, or on XLA replicas."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ENTRY = "tests.support.entry"
REPLICAS = {"single": 1, "accelerate": 2, "torchrun": 2, "xla": 8}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(layout, *arguments, entry=ENTRY, replicas=None, env=None, **popen):
    """Start `dualtrain *arguments` in a process group of its own. `entry` is the module to run as dualtrain."""
    arguments, replicas = [str(argument) for argument in arguments], str(replicas or REPLICAS[layout])
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": search_path, "OMP_NUM_THREADS": "1", "PJRT_DEVICE": "CPU"}
    command = [sys.executable, "-m", entry, *arguments]
    if layout == "accelerate":
        options = ["--multi_gpu", "--num_processes", replicas, "--main_process_port", str(free_port())]
        command[1:1] = ["-m", "accelerate.commands.launch", *options]
    elif layout == "torchrun":
        options = ["--nproc-per-node", replicas, "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
        command[1:1] = ["-m", "torch.distributed.run", *options]
    elif layout == "xla":
        variables["CPU_NUM_DEVICES"] = replicas
        if arguments[0] == "train":
            variables |= {"PYTHON": str(ROOT / "tests/support/python.sh"), "REAL_PYTHON": sys.executable}
            variables["ENTRY"] = entry
            command = [str(ROOT / "launch/tpu.sh"), *arguments[1:]]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **popen}
    return subprocess.Popen(command, env=variables | (env or {}), start_new_session=True, **options)


def finish(process, status=0, timeout=600):
    """Wait for a started command and check its exit status, unless `status` is None."""
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except BaseException:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        raise
    assert status in (None, process.returncode), f"exit status {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(layout, *arguments, status=0, timeout=600, **options):
    return finish(start(layout, *arguments, **options), status, timeout)
