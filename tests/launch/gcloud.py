"""A stand-in for `gcloud compute tpus tpu-vm`, whose TPU is the folder $CLOUD and whose workers are local shells.

As in the real one, `ssh` waits for all workers, and runs a command again if its connection breaks (status 255),
unless there is an outage.
"""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CLOUD = Path(os.environ["CLOUD"])
STATE = CLOUD / "state"
HOMES = [CLOUD / "worker-0", CLOUD / "worker-1"]


def describe():
    """The file holds the states to come. The last one stays."""
    if not STATE.exists():
        sys.exit("ERROR: (gcloud.compute.tpus.tpu-vm.describe) NOT_FOUND: Resource was not found")
    now, *later = STATE.read_text().split()
    if later:
        STATE.write_text(" ".join(later))
    if now == "offline":
        sys.exit("ERROR: There was a problem connecting")
    print(now)


def create():
    if refusal := next(CLOUD.glob("full-*"), None):
        refusal.unlink()
        sys.exit("ERROR: There is no more capacity in the zone")
    STATE.write_text("CREATING READY")


def delete():
    STATE.unlink()
    for home in HOMES:
        shutil.rmtree(home, ignore_errors=True)


def scp():
    for home in HOMES:
        home.mkdir(exist_ok=True)
        for source in sys.argv[6 : sys.argv.index("pod:")]:
            shutil.copy(source, home)


def ssh():
    (command,) = (word.removeprefix("--command=") for word in sys.argv if word.startswith("--command="))

    def run(home):
        home.mkdir(exist_ok=True)
        variables = os.environ | {"HOME": str(home), "TMPDIR": str(home)}
        # A worker's shell ignores no signal that the launcher ignores.
        shell = ["env", "--default-signal", "bash", "-c", command]
        for _ in range(2):
            session = subprocess.Popen(shell, cwd=home, env=variables, start_new_session=True)
            while True:
                try:
                    return session.wait(0.02)
                except subprocess.TimeoutExpired:
                    if (home / "disconnect").exists():
                        (home / "disconnect").unlink()
                        session.kill()
                        if (CLOUD / "outage").exists():
                            return 255
                        break
        return 255

    with ThreadPoolExecutor() as pool:
        sys.exit(next(filter(None, list(pool.map(run, HOMES))), 0))


assert sys.argv[1:4] == ["compute", "tpus", "tpu-vm"]
with (CLOUD / "calls").open("a") as log:
    print(json.dumps(sys.argv[4:]), file=log)
{"describe": describe, "create": create, "delete": delete, "scp": scp, "ssh": ssh}[sys.argv[4]]()
