"""Each contestant's commands for a heat."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.race.heat import Heat
from benchmarks.race.workloads import CROP_SCALE, LR, SMOOTHING, WEIGHT_DECAY

Commands = list[list[str]]
PEERS = ("timm", "notebook", "lightning")
NAMES = ("dualtrain", "eager", "compiled", *(f"{peer}-compiled" for peer in PEERS), *PEERS)


@dataclass(frozen=True)
class Contestant:
    commands: Callable[[Heat], Commands]
    code: str | None = None
    """Names what it may compile. Those with the same name find each other's code in the cache."""


def lineup(script: Path) -> dict[str, Contestant]:
    """`script` is timm's train.py."""
    timm = partial(timm_script, script)
    return {
        "dualtrain": Contestant(dualtrain, "blocks"),
        "eager": Contestant(bare),
        "compiled": Contestant(partial(_compiled, bare), "model"),
        "timm": Contestant(timm),
        "timm-compiled": Contestant(partial(_compiled, timm), "task"),
        "notebook": Contestant(notebook),
        "notebook-compiled": Contestant(partial(_compiled, notebook), "model"),
        "lightning": Contestant(lightning),
        "lightning-compiled": Contestant(partial(_compiled, lightning), "model"),
    }


def _compiled(commands: Callable[[Heat], Commands], heat: Heat) -> Commands:
    return commands(replace(heat, compile=True))


def bare(heat: Heat) -> Commands:
    return [["benchmarks.race.plain", "bare", heat.to_json()]]


def notebook(heat: Heat) -> Commands:
    return [["benchmarks.race.plain", "notebook", heat.to_json()]]


def lightning(heat: Heat) -> Commands:
    return [["benchmarks.race.with_lightning", heat.to_json()]]


def dualtrain(heat: Heat) -> Commands:
    """Packing counts in its time."""
    workload, out, data = heat.workload, Path(heat.out), Path(heat.data)
    recipe = {
        "data": {
            "path": str(out / "shards"),
            "fit": "crop",
            "validation": {"column": "split", "value": "val"} if workload.is_job else None,
        },
        "model": {"name": workload.model, "pretrained": workload.is_job},
        "augment": {"crop_scale": CROP_SCALE, "flip": "horizontal"},
        "train": {
            "image_size": workload.size,
            "batch_size": workload.batch,
            "norm_batch": workload.micro_batch,
            "epochs": workload.epochs,
            "lr": LR,
            "weight_decay": WEIGHT_DECAY,
            "schedule": "cosine",
            "warmup_epochs": 1,
            "clip_grad": None,
            "label_smoothing": SMOOTHING,
        },
        "hardware": {
            "backend": heat.device,
            "replicas": 1,
            "precision": heat.precision,
            "micro_batch": workload.micro_batch,
            "memory": f"{heat.memory_bytes / 1e6}MB" if heat.memory_bytes else "auto",
            "cache_dir": heat.cache,
        },
        "run": {"dir": str(out / "run"), "seed": heat.seed},
    }
    (out / "recipe.yaml").write_text(json.dumps(recipe))
    source = [str(data / "labels.csv"), "--size", "224"] if workload.is_job else [str(data / "train")]
    training = ["dualtrain", "train", str(out / "recipe.yaml"), *heat.overrides]
    return [["dualtrain", "pack", *source, str(out / "shards")], training]


def timm_script(script: Path, heat: Heat) -> Commands:
    workload = heat.workload
    settings = {
        "data-dir": heat.data,
        "val-split": "val" if workload.is_job else "",
        "model": workload.model,
        "num-classes": workload.classes,
        "img-size": workload.size,
        "crop-pct": 1.0,
        "batch-size": workload.micro_batch,
        "grad-accum-steps": workload.passes,
        "epochs": workload.epochs,
        "opt": "adamw",
        "opt-kwargs": "fused=True",
        "lr": LR,
        "weight-decay": WEIGHT_DECAY,
        "warmup-epochs": 1,
        "smoothing": SMOOTHING,
        "color-jitter": 0,
        "train-interpolation": "bilinear",
        "workers": min(heat.cores, 16),
        "device": heat.device,
        "amp-dtype": "float16" if heat.precision == "fp16" else "bfloat16",
        "seed": heat.seed,
        "output": heat.out,
        "experiment": "run",
    }
    switches = {
        "channels-last": True,
        "sched-on-updates": True,
        "pretrained": workload.is_job,
        "amp": heat.precision != "fp32",
        "pin-mem": heat.device == "cuda",
        "use-multi-epochs-loader": True,
        "grad-checkpointing": heat.memory_bytes,
        "torchcompile": heat.compile,
    }
    arguments = [f"--{name}={value}" for name, value in settings.items()] + ["--scale", *map(str, CROP_SCALE)]
    return [[str(script), *arguments, *(f"--{name}" for name, wanted in switches.items() if wanted)]]
