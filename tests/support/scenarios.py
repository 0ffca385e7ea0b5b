"""Many recipes in one launch, since starting replicas costs more than training the tiny network.

As an entry module it takes `train FOLDER [KEY=VALUE ...]` and trains every FOLDER/*.yaml in turn, with the
plugins FOLDER/*.py. Each replica leaves what it observed in FOLDER/NAME.RANK.json.
"""

import json
import os
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import torch

import dualtrain
from dualtrain.backends.selection import choose_launcher
from dualtrain.training.monitor import Monitor
from tests.support.layouts import run
from tests.support.network import TinyNormNet
from tests.support.tiny import write_recipe

_replica = threading.local()
_threads = threading.Barrier(int(os.environ.get("CPU_NUM_DEVICES", 1)))


def train_all(layout, folder, recipes, own_folders=False, **options):
    """Train recipes, given by name, each into FOLDER/NAME unless they keep their own. Returns what they said."""
    for name, recipe in recipes.items():
        write_recipe(
            folder / f"{name}.yaml", dualtrain.load_recipe(recipe, {} if own_folders else {"run.dir": folder / name})
        )
    return run(layout, "train", folder, entry="tests.support.scenarios", **options).stderr


def observations(folder, name):
    """One entry for each replica."""
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name}.*.json"))]


class _Launching(Exception):
    pass


def _work_of(recipe, plugins):
    """What `dualtrain.train` would have each replica do."""
    launcher = type(choose_launcher(recipe.hardware))
    with mock.patch.object(launcher, "launch", side_effect=_Launching) as launch, suppress(_Launching):
        dualtrain.train(recipe, plugins=plugins)
    return launch.call_args.args[0]


def _counters():
    if "torch_xla" not in sys.modules:
        joined = torch.distributed.is_initialized()
        return {"collectives": torch.distributed.group.WORLD._get_sequence_number_for_group() if joined else 0}
    from torch_xla.debug import metrics

    return {
        "compilations": (metrics.metric_data("CompileTime") or [0])[0],
        "reads": (metrics.metric_data("TransferFromDeviceTime") or [0])[0],
        "fallbacks": [name for name in metrics.counter_names() if name.startswith("aten::")],
    }


def _observe(module, inputs, output):
    is_real = type(output) is torch.Tensor and not output.is_meta
    if not (is_real and module.training and hasattr(_replica, "passes")):
        return
    if isinstance(module, TinyNormNet):
        _replica.passes.append(_counters() | {"dtype": str(output.dtype)})
    elif isinstance(module, torch.nn.Dropout) and module.p > 0 and _replica.name == "dropout":
        _replica.masks.append(output == 0)


def _observing(log_step):
    def observed(*arguments, **options):
        _threads.wait()  # XLA's counters are the whole process's, so no replica may run ahead of the count.
        _replica.steps.append(_counters() | {"traces": len(_replica.passes)})
        _threads.wait()
        return log_step(*arguments, **options)

    return observed


def _run_all(works, backend):
    for path, work in works.items():
        _replica.name, _replica.passes, _replica.masks, _replica.steps = path.stem, [], [], []
        before, started = _counters(), time.monotonic()
        work(backend)
        seen = {"before": before, "after": _counters(), "seconds": time.monotonic() - started}
        seen |= {
            "steps": _replica.steps,
            "passes": _replica.passes,
            "masks": [mask.cpu().tolist() for mask in _replica.masks],
        }
        path.with_suffix(f".{backend.rank}.json").write_text(json.dumps(seen))


if __name__ in ("__main__", "__mp_main__"):
    torch.nn.modules.module.register_module_forward_hook(_observe)
    Monitor.log_step = _observing(Monitor.log_step)

if __name__ == "__main__":
    _, _, folder, *overrides = sys.argv
    recipes = {path: dualtrain.load_recipe(path, overrides) for path in sorted(Path(folder).glob("*.yaml"))}
    works = {path: _work_of(recipe, list(Path(folder).glob("*.py"))) for path, recipe in recipes.items()}
    choose_launcher(next(iter(recipes.values())).hardware).launch(partial(_run_all, works))
