"""`dualtrain`, with a network and surroundings that misbehave as the variable FAULTS, a JSON object, says.

pause   seconds that each forward pass in training takes
kill    the moment at which the process sends itself SIGKILL: see `_arm_kill`
kill_after_step   or the step whose checkpoint is the last that it writes
ranks   the only ranks in which a worker fails

Others begin when a test makes a file in the working folder: `break-worker`, and `ballast`, which holds
the bytes that the processes are to hold in all. `building` appears there when the model is being built,
which then lasts while `hold` exists.
"""

import json
import mmap
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from timm.models import generate_default_cfgs, register_model

from dualtrain.cli.main import main
from dualtrain.loading import loader
from dualtrain.planning import batch_dependence
from dualtrain.runs.checkpoints import CheckpointWriter
from tests.support.network import TinyNormNet

default_cfgs = generate_default_cfgs({"faulty_net.weights": {"file": "never-opened"}})
WHITE = 0.999
_CHUNK_BYTES = 2**23


def _faults():
    return json.loads(os.environ.get("FAULTS", "{}"))


def for_planning():
    """Planning builds a user's model and runs it on a few small images, before any replica has started."""
    return any(frame.f_globals is vars(batch_dependence) for frame, _ in traceback.walk_stack(None))


def pause(training):
    time.sleep(_faults().get("pause", 0) * training)
    sys.audit("tests.forward")


class FaultyNet(TinyNormNet):
    """An image that is white all over gives NaN in training."""

    def forward(self, x):
        if not x.is_meta and type(x) is torch.Tensor and not for_planning():
            pause(self.training)
        if self.training:
            x = torch.where(x.amin((1, 2, 3), keepdim=True) > WHITE, torch.nan, x)
        return super().forward(x)


@register_model
def faulty_net(pretrained=False, num_classes=3, drop_rate=0.0, **_):
    model = FaultyNet(num_classes, drop_rate)
    if pretrained:
        with Path("downloads").open("a") as file:
            file.write("once\n")
        torch.nn.init.constant_(model.stem.weight, 0.125)
    if "FAULTS" in os.environ and not model.stem.weight.is_meta and not for_planning():
        Path("building").touch()
        while Path("hold").exists():
            time.sleep(0.05)
        _arm_once()
    return model


_unarmed = threading.Lock()


def _arm_once():
    if not _unarmed.acquire(blocking=False):
        return
    rank = int(os.environ.get("RANK", 0))
    if rank in _faults().get("ranks", [0]):
        _arm_worker()
    if rank == 0:
        threading.Thread(target=_hold_ballast, daemon=True).start()
    if "kill" in _faults():
        _arm_kill(**_faults()["kill"])
    if "kill_after_step" in _faults():
        _arm_kill_after(_faults()["kill_after_step"])


def _arm_worker():
    decode = loader.decode_into

    def decode_or_fail(*arguments):
        try:
            Path("break-worker").unlink()  # Succeeds for one call of one thread.
        except FileNotFoundError:
            return decode(*arguments)
        raise MemoryError("no room for the pixels")

    loader.decode_into = decode_or_fail


def _hold_ballast():
    chunks = []
    while True:
        time.sleep(0.1)
        with suppress(FileNotFoundError, ValueError, psutil.Error):
            wanted = int(Path("ballast").read_text())
            here = [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == os.getcwd() and not _is_tracker(p)]
            missing = round((wanted - sum(process.memory_full_info().pss for process in here)) / _CHUNK_BYTES)
            del chunks[: max(0, -missing)]
            flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
            chunks += [mmap.mmap(-1, _CHUNK_BYTES, flags=flags) for _ in range(missing)]


def _is_tracker(process):
    return "resource_tracker" in " ".join(process.cmdline())


def _arm_kill_after(step):
    save = CheckpointWriter.save

    def save_and_die(self, snapshot, *options):
        save(self, snapshot, *options)
        self.wait()
        if snapshot.outline["progress"]["step"] >= step:
            os.kill(os.getpid(), signal.SIGKILL)

    CheckpointWriter.save = save_and_die


def _arm_kill(checkpoints, event, seconds):
    """Once `checkpoints` are whole, wait for the next `event` on a checkpoint or the network, and `seconds` more."""
    renamed, passes = [], []

    def kill():
        os.kill(os.getpid(), signal.SIGKILL)

    def hook(name, arguments):
        if name != "tests.forward" and not (name in ("open", event, "os.rename") and "step-" in str(arguments[0])):
            return
        if name == event and len(renamed) >= checkpoints:
            threading.Timer(seconds, kill).start() if seconds else kill()
        if name == "os.rename":
            renamed.append(name)
            passes.clear()
        elif name == "tests.forward":
            passes.append(name)
            time.sleep(0.3 * (len(passes) > 12))  # A slow disk must not let the run race to its end.

    sys.addaudithook(hook)


if __name__ == "__main__":
    main()
