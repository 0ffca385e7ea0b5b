"""`dualtrain`, which sends itself SIGKILL just before its third write to the feature cache takes effect."""

import os
import signal
import sys

import tests.support.network  # noqa: F401
from dualtrain.cli.main import main
from dualtrain.planning import feature_cache

_writes = []


def _count(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(".features"):
        _writes.append(arguments[1])
        if len(_writes) == 3:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    feature_cache.PASSES_A_WRITE = 1
    sys.addaudithook(_count)
    main()
