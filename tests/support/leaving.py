"""An entry module. It writes to $THREADS.RANK how many threads gloo has after the command, and at the very end."""

import atexit
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch

from dualtrain.backends.eager.launcher import EagerLauncher


def _gloo_threads():
    count = 0
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            count += "gloo" in name.read_text()
    return count


def _write(counts):
    Path(f"{os.environ['THREADS']}.{os.environ['RANK']}").write_text(json.dumps([*counts, _gloo_threads()]))


def _replicate(backend):
    backend.replicate(torch.nn.Linear(2, 2))


def _run():
    if sys.argv[1] == "replicate":  # Without timm, so that DDP loads parts of torch only once the group exists.
        EagerLauncher("cpu", "auto").launch(_replicate)
    else:
        from tests.support.entry import main

        main()


if __name__ == "__main__":
    counts = []
    atexit.register(_write, counts)  # The first to be registered is the last to run.
    try:
        _run()
    finally:
        counts.append(_gloo_threads())
