"""Commands that start at once, because they are forked from a process that has imported torch and run nothing.

Importing takes several times as long as a tiny run. What only a fresh interpreter shows needs a real start.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SEARCH_PATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
REPLICA_MARK = "--multiprocessing-fork"
"""XLA's supervisor knows a replica by this word in its command line, and a fork has its parent's."""
_IMPORTS = (
    "torch._dynamo",
    "torch._inductor.config",
    "torch.distributed.tensor",
    "sklearn.metrics",
    "tensorboardX",
    "matplotlib.figure",
    "dualtrain.backends.eager.launcher",
    "dualtrain.cli.main",
    "dualtrain.commands.predict",
    "dualtrain.commands.train",
    "torch_xla.distributed.xla_multiprocessing",
)
_one_question = threading.Lock()


@cache
def _server():
    """It ends when its input closes, with this process."""
    variables = {**os.environ, "PYTHONPATH": SEARCH_PATH, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([sys.executable, "-m", __name__, REPLICA_MARK], env=variables, cwd=ROOT, **pipes)
    atexit.register(server.communicate)
    return server


def _ask(**request):
    with _one_question:
        print(json.dumps(request, default=str), file=_server().stdin, flush=True)
        return json.loads(_server().stdout.readline())


class Fork:
    """`python -m entry *arguments` in a session of its own, with the part of `subprocess.Popen` that tests use.

    `stdout` and `stderr` are paths, and `env` adds to this process's variables.
    """

    def __init__(self, entry, *arguments, stdout, stderr, cwd=None, env=()):
        place = {"cwd": cwd or os.getcwd(), "env": {**os.environ, **dict(env)}, "outputs": [stdout, stderr]}
        self.pid, self.returncode = _ask(entry=entry, arguments=list(map(str, arguments)), **place), None

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask(poll=self.pid)
        return self.returncode

    def wait(self, timeout=None):
        started = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - started > timeout:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.02)
        return self.returncode


def _serve():
    for name in _IMPORTS:
        with suppress(ModuleNotFoundError):
            importlib.import_module(name)
    if xmp := sys.modules.get(_IMPORTS[-1]):
        xmp.spawn = partial(xmp.spawn, start_method="fork")
    gc.freeze()
    gc.freeze = gc.unfreeze = lambda: None  # Collecting what was imported would copy every page of it.
    for request in map(json.loads, sys.stdin):
        if "poll" in request:
            pid, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif (answer := os.fork()) == 0:
            _become(**request)
        print(json.dumps(answer), flush=True)


def _become(entry, arguments, cwd, env, outputs):
    status = 1
    try:
        os.setsid()
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(env)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for number, path in enumerate(outputs, 1):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
        atexit._clear()
        sys.argv[1:] = arguments
        runpy.run_module(entry, run_name="__main__", alter_sys=True)
        status = 0
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


if __name__ == "__main__":
    _serve()
