"""Inductor's real code for an NVIDIA card that is only described. It uses torch's private interfaces.

Autograd needs a driver for CUDA tensors, even fake ones. So torch traces and partitions each block on the CPU, and only
the finished graphs are moved to the card. Nothing is computed.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._inductor import compile_fx, ir
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map, tree_map_only

from benchmarks.traffic.kernels import Kernel, library_kernels

_CARD = torch.device("cuda", 0)
_TRITON_KERNEL = re.compile(r"async_compile\.triton\('\w+', '''(.+?)''', device_str=", re.DOTALL)


@dataclass(frozen=True)
class Chip:
    target: str
    """Its name for `plan --target`."""
    capability: tuple[int, int]
    processors: int
    threads_per_processor: int

    @contextmanager
    def described(self) -> Iterator[None]:
        """Answers what Inductor asks of a driver."""
        properties = SimpleNamespace(
            name=self.target,
            major=self.capability[0],
            minor=self.capability[1],
            multi_processor_count=self.processors,
            max_threads_per_multi_processor=self.threads_per_processor,
            regs_per_multiprocessor=2**16,
            warp_size=32,
            total_memory=16 * 2**30,
            L2_cache_size=4 * 2**20,
            gcnArchName="",
        )
        with ExitStack() as patches:
            for name, answer in (
                ("torch.cuda.current_device", 0),
                ("torch.cuda.get_device_capability", self.capability),
                ("torch.cuda.get_device_properties", properties),
                ("torch._dynamo.device_interface.CudaInterface.get_device_properties", properties),
                ("torch._C._select_conv_backend", torch._C._ConvBackend.Cudnn),
                ("torch._inductor.scheduler.has_triton", True),
                ("torch._inductor.runtime.triton_helpers.set_driver_to_gpu", None),
                ("torch.utils._triton.triton_hash_with_backend", self.target),
            ):
                patches.enter_context(patch(name, return_value=answer))
            yield


CHIPS = {
    "sm_75": Chip("t4", (7, 5), 40, 1024),
    "sm_80": Chip("a100", (8, 0), 108, 2048),
    "sm_90": Chip("h100", (9, 0), 132, 2048),
}


@dataclass
class Lowered:
    """One forward or backward graph."""

    kernels: list[Kernel] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    """Of its Triton kernels."""
    lifetimes: list[tuple[dict[str, int], set[str]]] = field(default_factory=list)
    """For each kernel, the bytes of the buffers that it makes, and the buffers that it is the last to use."""
    inputs: dict[str, int] = field(default_factory=dict)
    """Each one's storage, by its name."""
    outputs: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class _Output:
    """A view of a storage, which an input or another output may share."""

    storage: int
    storage_bytes: int
    dtype: torch.dtype
    geometry: tuple[Any, ...]

    @classmethod
    def of(cls, node: fx.Node) -> "_Output":
        value = node.meta["val"]
        geometry = value.shape, value.stride(), value.storage_offset()
        return cls(_storage(node), value.untyped_storage().nbytes(), value.dtype, geometry)


def lower(module: fx.GraphModule, inputs: list[Any], chip: Chip, backward: bool, inference: bool) -> Lowered:
    results = module.graph.output_node().args[0]
    placeholders = module.graph.find_nodes(op="placeholder")
    lowered = Lowered(inputs={node.name: _storage(node) for node in placeholders})
    lowered.outputs = [_Output.of(result) if isinstance(result, fx.Node) else result for result in results]
    for node in module.graph.nodes:
        node.args, node.kwargs = tree_map_only(torch.device, lambda _: _CARD, (node.args, dict(node.kwargs)))
    with _disable_current_modes(), torch._guards.tracing(None), torch.no_grad(), chip.described():
        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        with mode:
            inputs = [torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=_CARD) for each in inputs]
        compile_fx.view_to_reshape(module)
        compile_fx.fake_tensor_prop(module, inputs)
        compile_fx._recursive_record_original_output_strides(module)
        with V.set_fake_mode(mode), V.set_debug_handler(DebugContext()):
            compile_fx._recursive_post_grad_passes(module, is_inference=inference)
            graph = GraphLowering(module, inputs, mode.shape_env, is_backward=backward, is_inference=inference)
            with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
                graph.run(*inputs)
                lowered.sources = _TRITON_KERNEL.findall(graph.codegen()[0].value)
                _read_schedule(graph, lowered)
    return lowered


def _storage(node: fx.Node) -> int:
    return node.meta["val"].untyped_storage()._cdata


def _read_schedule(graph: GraphLowering, lowered: Lowered) -> None:
    for node in graph.scheduler.nodes:
        if not node.is_extern():
            moved = node.get_read_write_buffers_sizes()
            lowered.kernels += [Kernel("triton", moved)] * (moved > 0)
        elif not isinstance(node.node, ir.MultiOutput):
            lowered.kernels += _of_library(node.node)
        made = {
            buffer.get_name(): int(buffer.node.get_numel()) * buffer.node.get_dtype().itemsize
            for buffer in node.get_outputs()
            if type(buffer.node.get_output_spec()) in (ir.FixedLayout, ir.FlexibleLayout)
            and buffer.get_name() not in {*graph.removed_buffers, *graph.inplaced_to_remove}
        }
        lowered.lifetimes.append((made, set(node.last_usage)))


def _of_library(call: ir.ExternKernel) -> list[Kernel]:
    """By the same rules as plain PyTorch's operators. Inductor itself counts a convolution's backward pass as 0."""
    node = call.fx_node
    if node is None or not isinstance(node.target, torch._ops.OpOverload):
        raise NotImplementedError(f"Can't count the bytes of {call}")
    args, kwargs = tree_map(lambda x: x.meta["val"] if isinstance(x, fx.Node) else x, (node.args, dict(node.kwargs)))
    return library_kernels(node.target, args, kwargs, node.meta["val"])


def build_cubins(sources: list[str], chip: Chip) -> int:
    """Compile each kernel to machine code at the first launch configuration that Inductor would try."""
    from torch._inductor.codecache import PyCodeCache

    built = 0
    with chip.described(), torch._inductor.config.patch(use_static_cuda_launcher=False):
        for source in sources:
            kernel = getattr(PyCodeCache.load(source), re.findall(r"^def (\w+)\(", source, re.MULTILINE)[-1])
            binary = kernel._precompile_config(kernel.configs[0]).kernel
            built += f".target sm_{chip.capability[0]}{chip.capability[1]}" in binary.asm["ptx"] and bool(
                binary.asm["cubin"]
            )
    return built


def act_out(lowered: Lowered, inputs: list[Tensor]) -> list[Any]:
    """Allocate and free fake tensors as the compiled graph would real ones, and give its outputs' shapes."""
    alive = dict(zip(lowered.inputs, inputs, strict=True))
    wanted = {output.storage for output in lowered.outputs if isinstance(output, _Output)}
    returned = {storage: alive[name] for name, storage in lowered.inputs.items() if storage in wanted}
    inputs.clear()
    for made, last_used in lowered.lifetimes:
        alive |= {name: torch.empty(size, dtype=torch.uint8) for name, size in made.items()}
        alive = {name: tensor for name, tensor in alive.items() if name not in last_used}
    del alive
    outputs = []
    for output in lowered.outputs:
        if isinstance(output, _Output):
            if output.storage not in returned:
                returned[output.storage] = torch.empty(
                    output.storage_bytes // output.dtype.itemsize, dtype=output.dtype
                )
            output = returned[output.storage].as_strided(*output.geometry).data
        outputs.append(output)
    return outputs
