"""A function of the backend, run on one XLA replica. It is forked, and so starts at once."""

import pickle
import sys
import tempfile
from pathlib import Path

from dualtrain.backends.xla.launcher import XlaLauncher
from tests.support.layouts import run


def on_xla(work, env=()):
    with tempfile.TemporaryDirectory() as folder:
        parcel = Path(folder, "parcel")
        parcel.write_bytes(pickle.dumps(work))
        run("xla", parcel, entry=__name__, replicas=1, env=env)
        return pickle.loads(parcel.read_bytes())


if __name__ == "__main__":
    parcel = Path(sys.argv[1])
    parcel.write_bytes(pickle.dumps(XlaLauncher("fp32").launch(pickle.loads(parcel.read_bytes()))))
