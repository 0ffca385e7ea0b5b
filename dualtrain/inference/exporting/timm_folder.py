"""A folder for `timm.create_model("local-dir:...")`, or for the Hugging Face Hub, with a model card."""

import html
import json
import re
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import timm
from safetensors.torch import save_file
from torch import nn

from dualtrain.errors import UserError
from dualtrain.inference.trained import TrainedRun
from dualtrain.models.build import timm_arguments
from dualtrain.units import format_figure

FILES = ("README.md", "config.json", "model.safetensors")
_CROP_MODES = {"pad": "border", "stretch": "squash", "crop": "center"}
_OF_THE_SOURCE = ("url", "hf_hub_id", "hf_hub_filename", "file", "source", "architecture", "tag", "pool_size")
_OF_ITS_TASK = (
    "low",
    "span",
    "label_names",
    "label_descriptions",
    "label_offset",
    "test_input_size",
    "test_crop_pct",
    "custom_load",
)


def write_timm(folder: Path, run: TrainedRun, caller_steps: list[str]) -> nn.Module:
    """Write a run as a folder for timm, and return the model as timm reads it back."""
    if (arguments := timm_arguments(run.recipe, run.encoding, run.card.views)) is None:
        raise UserError(
            f"timm can't build {run.address}, which is a plugin's model or has views, extra inputs, GeM, an embedding, "
            "ArcFace or a decoder. Use --format onnx or torch."
        )
    model: Any = run.model()
    size, source = run.recipe.train.image_size, model.pretrained_cfg
    settings = {name: value for name, value in source.items() if name not in _OF_THE_SOURCE + _OF_ITS_TASK}
    settings |= {
        "input_size": [run.encoding.channels, *size],
        "crop_pct": 1.0,
        "crop_mode": _CROP_MODES[run.recipe.data.fit],
    }
    settings |= {"interpolation": "bilinear", "num_classes": run.encoding.outputs}
    config = {
        "architecture": source["architecture"],
        "num_classes": arguments.pop("num_classes"),
        "label_names": list(_output_names(run)),
        "model_args": {
            name: value for name, value in arguments.items() if name not in ("model_name", "pretrained_cfg_overlay")
        },
        "pretrained_cfg": settings,
        "exported_by": "dualtrain",
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    save_file({name: each.contiguous() for name, each in model.state_dict().items()}, folder / "model.safetensors")
    (folder / "model.safetensors").chmod((folder / "config.json").stat().st_mode)
    (folder / "README.md").write_text(_card(run, config, caller_steps), encoding="utf-8")
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def _output_names(run: TrainedRun) -> Iterator[str]:
    prefixes = ["", *(f"{each.label}: " for each in run.recipe.task.auxiliary)]
    for prefix, task in zip(prefixes, run.encoding.tasks, strict=True):
        yield from (prefix + name for name in task.names[-task.outputs :])


def _card(run: TrainedRun, config: dict[str, Any], caller_steps: list[str]) -> str:
    from jinja2 import Environment

    environment = Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"figure": format_figure, "text": _as_text}
    template = environment.from_string(files(__package__).joinpath("card.md").read_text(encoding="utf-8"))
    metrics = (run.folder.finished_summary() or {}).get("metrics", {})
    return template.render(
        recipe=run.recipe,
        task=run.encoding.main,
        scales=run.encoding.scales,
        config=config,
        steps=caller_steps,
        metrics={name: value for name, value in metrics.items() if value is not None},
    )


def _as_text(text: str) -> str:
    """So that Markdown shows a user's name for a column as it is, also inside a table."""
    marks = re.sub(r"[\\`*\[\]|~$#!]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))
    return html.escape(marks, quote=False)
