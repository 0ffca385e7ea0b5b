"""A stand-in for `python -m dualtrain train`. $CLOUD/script lists, for each start, what each worker does."""

import json
import os
import signal
import sys
import time
from pathlib import Path

cloud, home = Path(os.environ["CLOUD"]), Path(os.environ["HOME"])
worker = int(home.name[-1])
starts = cloud / f"starts-{worker}"
start = len(starts.read_text().splitlines()) if starts.exists() else 0
action = json.loads((cloud / "script").read_text())[start][worker]


def stop(*_):
    (cloud / f"saved-{start}-{worker}").touch()
    print("Stopped at step 3 (signal), with a checkpoint. To go on, run the same command again.", file=sys.stderr)
    sys.exit(0)


signal.signal(signal.SIGTERM, signal.SIG_IGN if action == "hang" else stop)
with starts.open("a") as log:
    print(json.dumps({"arguments": sys.argv[1:], "files": os.listdir(), "pid": os.getpid()}), file=log)
other = cloud / f"starts-{1 - worker}"
while not other.exists() or len(other.read_text().splitlines()) <= start:
    time.sleep(0.01)

if action == "preempted":
    (cloud / "state").write_text("READY PREEMPTED")
if action == "deleted":
    (cloud / "state").unlink()
if action in ("preempted", "deleted", "signalled"):
    stop()
if action == "repaired":
    (cloud / "state").write_text("offline REPAIRING READY")
    sys.exit(1)
if action == "disconnected":
    os.close(1)  # The connection's ends, which would otherwise keep the launcher reading.
    os.close(2)
    (home / "disconnect").touch()
if action in ("train", "hang", "disconnected"):
    time.sleep(100)
print(f"Worker {worker} ends with {action}.", file=sys.stderr)
sys.exit(action)
