"""Writing a `Portable` as a file of torch.export or ONNX, and running that file."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram

from dualtrain.errors import UserError
from dualtrain.inference.exporting.portable import Portable

Inputs = dict[str, np.ndarray]
Runner = Callable[[Inputs], np.ndarray]
"""Gives the written file's `scores`."""
_AXES = {"images": ("N", "V", "H", "W"), "sizes": ("N", "V"), "numbers": ("N",), "categories": ("N",)}


def check_onnx() -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise UserError(f"--format onnx needs {' and '.join(missing)}. Run: pip install 'dualtrain[onnx]'")


def write_torch(path: Path, module: Portable, example: Inputs, metadata: dict[str, Any]) -> Runner:
    with _quiet():
        with path.open("wb") as file:
            torch.export.save(_traced(module, example), file, extra_files=_as_texts(metadata))
        with path.open("rb") as file:
            loaded = torch.export.load(file).module()
    return partial(run_module, loaded)


def run_module(module: Callable[..., Any], inputs: Inputs) -> np.ndarray:
    arguments, options = _as_arguments(inputs)
    with torch.no_grad():
        outputs = module(*arguments, **options)
    return (outputs[0] if isinstance(outputs, tuple) else outputs).numpy()


def write_onnx(path: Path, module: Portable, example: Inputs, metadata: dict[str, Any]) -> Runner:
    import onnxruntime

    outputs = list(module.scores.output_names)
    with _quiet():
        program = torch.onnx.export(
            _traced(module, example), input_names=list(example), output_names=outputs, dynamo=True, verbose=False
        )
    assert program is not None
    graph = program.model.graph
    for value in [*graph.inputs, *graph.outputs]:
        for axis, name in enumerate(free_axes(value.name or "", "sizes" in example)):
            value.shape[axis] = name  # type: ignore[index]
    for node in graph.all_nodes():
        node.metadata_props.clear()  # It holds the paths of this machine's source files.
    program.model.metadata_props.update(_as_texts(metadata))
    if sum(tensor.nbytes for tensor in module.state_dict().values()) > 2e9:
        raise UserError("One ONNX file holds up to 2 GB of weights. Export one fold, or use --format torch.")
    path.write_bytes(program.model_proto.SerializeToString())
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(["scores"], inputs)[0]


def _traced(module: Portable, example: Inputs) -> ExportedProgram:
    shapes = {name: dict.fromkeys(range(len(free_axes(name, "sizes" in example))), Dim.AUTO) for name in example}
    return torch.export.export(module.eval().requires_grad_(False), *_as_arguments(example), dynamic_shapes=shapes)


def free_axes(name: str, bags: bool) -> list[str]:
    """The axes of an input or output that take any length."""
    return [axis for axis in _AXES.get(name, ("N",)) if axis != "V" or bags]


def _as_arguments(inputs: Inputs) -> tuple[tuple[torch.Tensor], dict[str, torch.Tensor]]:
    tensors = {name: torch.from_numpy(values) for name, values in inputs.items()}
    return (tensors.pop("images"),), tensors


def _as_texts(metadata: dict[str, Any]) -> dict[str, str]:
    return {name: json.dumps(value) for name, value in metadata.items()}


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of their own insides. The check of the file is what counts."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
