"""A function of the backend, run on one XLA replica. It is forked, and so starts at once."""

import sys
import tempfile
from pathlib import Path

from dualtrain.backends.processes.mailbox import fetch, post
from dualtrain.backends.xla.launcher import XlaLauncher
from tests.support.layouts import run


def on_xla(work, env=()):
    with tempfile.TemporaryDirectory() as folder:
        post(Path(folder), "work", work)
        run("xla", folder, entry=__name__, replicas=1, env=env)
        return fetch(Path(folder, "result"))


if __name__ == "__main__":
    mailbox = Path(sys.argv[1])
    post(mailbox, "result", XlaLauncher("fp32").launch(fetch(mailbox / "work")))
