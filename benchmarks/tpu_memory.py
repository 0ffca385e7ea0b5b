"""Give dualtrain's XLA training pass to the real TPU compiler, with no TPU, and compare its memory with the plan's.

    make bench-tpu-memory

The pass is traced with torch-xla, and compiled for one v5e chip with jax and libtpu in an environment of their
own, whose Python is the first argument. Exits with 1 if a prediction is under the compiler's figure or more than
25% above it, or if recomputation saves nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# Model, image size, micro-batch and hardware.memory.
CASES = [
    "resnet10t:256:8:auto",
    "resnet10t:256:8:min",
    "resnet18:512:8:auto",
    "vit_tiny_patch16_224:384:8:auto",
    "efficientnet_b0:384:8:auto",
    "convnext_atto:384:8:auto",
]


def trace(case: str, path: Path) -> Any:
    """Write one pass of the real step as StableHLO, and return its plan."""
    import torch_xla.core.xla_model as xm

    import dualtrain
    from dualtrain.backends.targets import named_target
    from dualtrain.backends.xla.backend import XlaBackend
    from dualtrain.layers.norm import Grouping
    from dualtrain.loading.decoding import Canvas
    from dualtrain.loading.noise import with_noise
    from dualtrain.memory.apply.policy import apply_policy
    from dualtrain.models.network import place_model
    from dualtrain.models.optimizers import build_optimizer
    from dualtrain.planning.phase_model import PhaseModel
    from dualtrain.planning.planner import choose_phase
    from dualtrain.training.state import State
    from dualtrain.training.traced_step import TracedStep

    name, size, batch, memory = case.split(":")
    content = {
        "data": {"path": "unused"},
        "model": {"name": name, "pretrained": False},
        "train": {"image_size": size, "batch_size": batch, "norm_batch": batch},
        "hardware": {"memory": memory, "micro_batch": batch},
    }
    recipe, target = dualtrain.load_recipe(content), named_target("tpu-v5e-1", "bf16")
    phase_model = PhaseModel.examine(recipe, 10, Canvas(3, *recipe.train.image_size))
    backend = XlaBackend(target.traits, None, bool)  # First: autograd counts devices at its first backward pass.
    stage = choose_phase(phase_model, target)
    model = place_model(phase_model.build(target.traits), backend)
    apply_policy(model, stage.policy, backend)
    state = State(model, build_optimizer(model, recipe.train, target.traits))
    step = TracedStep(state, phase_model, backend, Grouping(), 1)
    loss = step.one_pass(*backend.place(with_noise(phase_model.blank_batch(stage.micro_batch, backend.staging))))
    path.write_text(xm.get_stablehlo([loss, step.sums]))
    del step.sums  # Or the next case's first sync would run this pass on the CPU.
    return stage


def compile_for_v5e(path: Path) -> None:
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",  # Or libtpu asks the cloud's metadata server.
        TPU_ACCELERATOR_TYPE="v5litepod-8",
        TPU_WORKER_HOSTNAMES="localhost",
        JAX_PLATFORMS="cpu",
    )
    from jax._src.lib import xla_client
    from jax.experimental.topologies import get_topology_desc

    chip = get_topology_desc("v5e:2x4", "tpu").devices[0]
    program = chip.client.compile(path.read_bytes(), xla_client.DeviceList((chip,)), xla_client.CompileOptions())
    sizes = program.get_compiled_memory_stats()
    # The outputs are left out: in training they take the place of the gradients among the arguments.
    print(json.dumps(sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + sizes.generated_code_size_in_bytes))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has jax and libtpu")
    parser.add_argument("cases", nargs="*", default=CASES, help="MODEL:SIZE:MICRO_BATCH:MEMORY")
    options = parser.parse_args()
    os.environ["PJRT_DEVICE"] = "CPU"
    compiled, missed = {}, False
    print("| Case | Tensors | Predicted | Compiler | Ratio |\n|---|---|---|---|---|")
    for case in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            stage = trace(case, Path(folder) / "pass.mlir")
            command = [options.python, __file__, "--compile", f"{folder}/pass.mlir"]
            graph_bytes = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        # The optimizer's state and the next batch are on the device too, but not in this graph.
        compiled[case] = graph_bytes + stage.optimizer_bytes + stage.batch_bytes // 2
        ratio = stage.predicted_bytes / compiled[case]
        missed |= not 1 <= ratio <= 1.25
        missed |= case.endswith(":min") and compiled[case] >= compiled.get(case[:-3] + "auto", float("inf"))
        sizes = " | ".join(f"{n / 1e9:.3f} GB" for n in (stage.tensor_bytes, stage.predicted_bytes, compiled[case]))
        print(f"| {case} | {sizes} | {ratio:.2f} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(compile_for_v5e(Path(sys.argv[2])) if sys.argv[1:2] == ["--compile"] else main())
