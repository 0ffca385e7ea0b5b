"""Commands that start at once, because they are forked from a process that has imported torch and run nothing."""

import json
import os
import subprocess
import sys
import traceback

from tests.support.layouts import ROOT


class ForkServer:
    def __init__(self):
        variables = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._server = subprocess.Popen([sys.executable, "-m", __name__], env=variables, cwd=ROOT, **pipes)

    def ask(self, **request):
        print(json.dumps(request, default=str), file=self._server.stdin, flush=True)
        return json.loads(self._server.stdout.readline())

    def start(self, *arguments, cwd, env, output):
        return Fork(self, self.ask(arguments=arguments, cwd=cwd, env=env, output=output))

    def close(self):
        self._server.communicate()


class Fork:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, server, pid):
        self._server, self.pid, self.returncode = server, pid, None

    def poll(self):
        if self.returncode is None:
            self.returncode = self._server.ask(poll=self.pid)
        return self.returncode


def _serve():
    import torch._dynamo  # noqa: F401

    import dualtrain.backends.eager.launcher
    import dualtrain.commands.train  # noqa: F401
    from tests.support import faults

    sys.modules["__main__"] = faults  # XLA's replica processes import the main module.

    for request in map(json.loads, sys.stdin):
        if "poll" in request:
            pid, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if pid else None
        elif (answer := os.fork()) == 0:
            _become(faults.main, **request)
        print(json.dumps(answer), flush=True)


def _become(main, arguments, cwd, env, output):
    status = 1
    try:
        os.setsid()
        os.chdir(cwd)
        os.environ.update(env)
        descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        sys.argv = ["dualtrain", *arguments]
        main()
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)


if __name__ == "__main__":
    _serve()
