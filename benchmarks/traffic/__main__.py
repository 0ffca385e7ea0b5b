"""The bytes and launches of a real training pass on a GPU, for plain PyTorch and for the tuned path. No GPU is needed.

Each figure covers resampling, augmentation, the model and the loss, forward and backward. Exits with 1 if a model at
its default size misses its target, or a kernel does not build.
"""

import argparse
import json
import sys
from typing import Any

from benchmarks.traffic.kernels import Kernel
from benchmarks.traffic.lowering import CHIPS, build_cubins
from benchmarks.traffic.passes import phase_model_of, plain_kernels
from benchmarks.traffic.roofline import CARDS
from benchmarks.traffic.tuned import tuned_pass
from dualtrain.backends.targets import named_target
from dualtrain.errors import UserError
from dualtrain.planning.planner import choose_phase

SIZE, MICRO_BATCH = 1024, 8
MODEL_TARGETS = {"efficientnet_b2": 6.4e9, "resnet50": 8.3e9, "convnext_tiny": 8.3e9}
INPUT_TARGET = 0.15e9
AUGMENTED_TARGET = 0.4e9
ALL_AUGMENTATIONS = [
    *(f"augment.{key}=0.2" for key in ("zoom", "shift", "saturation", "hue", "mixup", "cutmix")),
    *(f"augment.{key}=0.5" for key in ("gamma", "blur", "sharpen", "noise", "elastic")),
    *("augment.quarter_turns=true", "augment.shear=10", "augment.policy=rand", "augment.erase_boxes=8"),
]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.traffic", description=__doc__)
    parser.add_argument("model", help="a timm model")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="recipe keys, such as hardware.memory=4.7GB")
    parser.add_argument("--size", type=int, default=SIZE)
    parser.add_argument("--micro-batch", type=int, default=MICRO_BATCH)
    parser.add_argument("--chip", choices=CHIPS, default="sm_90", help="whose code Inductor writes")
    parser.add_argument("--build", action="store_true", help="also compile each Triton kernel to machine code")
    parser.add_argument("--all-augmentations", action="store_true", help="turn on all that run on the device")
    parser.add_argument("--json", action="store_true")
    return parser.parse_intermixed_args()


def count(options: argparse.Namespace) -> dict[str, Any]:
    chip, overrides = CHIPS[options.chip], [*ALL_AUGMENTATIONS * options.all_augmentations, *options.overrides]
    phase_model = phase_model_of(options.model, options.size, options.micro_batch, overrides)
    target = named_target(chip.target, phase_model.recipe.hardware.precision)
    plan = choose_phase(phase_model, target)
    print(f"Lowering {options.model} for {options.chip}, which takes minutes: {plan.describe()}.", file=sys.stderr)
    tuned = tuned_pass(phase_model, target, plan, chip)
    sources = list({source for graph in tuned.graphs for source in graph.sources})
    return {
        "model": options.model,
        "image_size": phase_model.recipe.train.image_size,
        "micro_batch": plan.micro_batch,
        "chip": options.chip,
        "precision": target.traits.precision,
        **_figures("plain", plain_kernels(phase_model, target), plan.micro_batch),
        **_figures("tuned", tuned.kernels, plan.micro_batch),
        "compiled_graphs": len(tuned.graphs),
        "triton_kernels": len(sources),
        "built_kernels": build_cubins(sources, chip) if options.build else None,
        "planned_tensor_bytes": plan.tensor_bytes,
        "tuned_tensor_bytes": tuned.peak_bytes,
    }


def _figures(path: str, kernels: list[Kernel], images: int) -> dict[str, Any]:
    model, inputs = (sum(k.moved_bytes for k in kernels if k.part == part) // images for part in ("model", "input"))
    return {
        f"{path}_bytes": model + inputs,
        f"{path}_model_bytes": model,
        f"{path}_input_bytes": inputs,
        f"{path}_launches": len(kernels),
        f"{path}_rooflines": {name: round(images / card.seconds(kernels), 1) for name, card in CARDS.items()},
    }


def as_text(figures: dict[str, Any]) -> str:
    rows = [
        ["", "Model and loss, GB an image", "Input handling", "Launches a pass", *(f"{n}, images/s" for n in CARDS)]
    ]
    rows.append(["---"] * len(rows[0]))
    for path in ("plain", "tuned"):
        sizes = [f"{figures[f'{path}_{part}_bytes'] / 1e9:.2f}" for part in ("model", "input")]
        rates = [f"{rate:.0f}" for rate in figures[f"{path}_rooflines"].values()]
        rows.append([path, *sizes, str(figures[f"{path}_launches"]), *rates])
    built = "" if figures["built_kernels"] is None else f", of which {figures['built_kernels']} build"
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) + (
        f"\n\n{figures['compiled_graphs']} graphs with {figures['triton_kernels']} Triton kernels for {figures['chip']}"
        f"{built}. Its tensors peak at {figures['tuned_tensor_bytes'] / 1e9:.2f} GB, and the plan allows "
        f"{figures['planned_tensor_bytes'] / 1e9:.2f}."
    )


def misses(options: argparse.Namespace, figures: dict[str, Any]) -> list[str]:
    limits = {}
    if options.model in MODEL_TARGETS and (options.size, options.micro_batch, options.overrides) == (
        SIZE,
        MICRO_BATCH,
        [],
    ):
        limits = {"tuned_model_bytes": MODEL_TARGETS[options.model], "tuned_input_bytes": INPUT_TARGET}
    if options.all_augmentations and options.size == SIZE:
        limits["tuned_input_bytes"] = AUGMENTED_TARGET
    missed = [f"{name} is above {limit / 1e9:g} GB." for name, limit in limits.items() if figures[name] > limit]
    return missed + ["Some kernels do not build."] * (figures["built_kernels"] not in (None, figures["triton_kernels"]))


def main() -> int:
    options = parse()
    try:
        figures = count(options)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    print(json.dumps(figures, indent=2) if options.json else as_text(figures))
    for miss in (missed := misses(options, figures)):
        print(f"Missed: {miss}", file=sys.stderr)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
