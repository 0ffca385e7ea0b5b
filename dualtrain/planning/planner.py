"""Choosing the micro-batch, the gradient accumulation and the activation checkpointing that fit a device."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dualtrain.backends.protocol import Target
from dualtrain.errors import UserError
from dualtrain.memory.apply.policy import CheckpointPolicy
from dualtrain.planning.feature_cache import images_a_pass
from dualtrain.planning.feature_plan import describe_cache
from dualtrain.planning.phase_model import PhaseModel
from dualtrain.planning.phase_trace import PhaseTracer, StepCost
from dualtrain.planning.plan import PhasePlan, Plan
from dualtrain.planning.plan_cache import PlanCache
from dualtrain.planning.speedups import demanded
from dualtrain.recipe.loading import load_recipe
from dualtrain.recipe.schema import Hardware, Stage
from dualtrain.system.host_budget import plan_loader
from dualtrain.units import format_bytes, parse_bytes

_FULL_PASS_PIXELS = 16 * 1024**2
"""Beyond this many pixels a pass, a larger micro-batch only takes memory."""


def budget_bytes(hardware: Hardware, target: Target) -> int:
    if hardware.memory in ("auto", "min"):
        return target.capacity_bytes
    return min(parse_bytes(hardware.memory), target.capacity_bytes)


def choose_phases(phase_models: list[PhaseModel], target: Target) -> list[PhasePlan]:
    """A phase is traced only if `hardware.cache_dir` has no plan for it."""
    stages = []
    for phase_model in phase_models:
        cache = PlanCache("plans", phase_model, target, budget_bytes(phase_model.recipe.hardware, target))
        if (stage := cache.read()) is None:
            try:
                stage = choose_phase(phase_model, target)
            except UserError as error:
                raise UserError(f"{phase_model.title}: {error}" if len(phase_models) > 1 else error) from None
            cache.write(stage)
        stages.append(stage)
    return stages


def whole_plan(phase_models: list[PhaseModel], target: Target, stages: list[PhasePlan]) -> Plan:
    hardware = phase_models[0].recipe.hardware
    host_bytes = max(
        _host_bytes(phase_model, target, stage) for phase_model, stage in zip(phase_models, stages, strict=True)
    )
    outlines = [
        {
            "title": each.title,
            "image_size": each.recipe.train.image_size,
            "batch_size": each.recipe.train.batch_size,
            "frozen": len(each.frozen),
            "feature_cache": describe_cache(each, target.traits),
        }
        for each in phase_models
    ]
    return Plan(target, hardware, budget_bytes(hardware, target), host_bytes, list(stages), outlines)


def _host_bytes(phase_model: PhaseModel, target: Target, stage: PhasePlan) -> int:
    hardware = phase_model.recipe.hardware
    # The target's host is unknown, so the loader is sized as if RAM were plentiful.
    loader = plan_loader(
        hardware.model_copy(update={"host_memory": "1000TB"}),
        replicas=target.replicas,
        micro_batch=stage.micro_batch,
        accumulation=stage.accumulation,
        image_bytes=phase_model.sample_bytes,
        decodes=phase_model.features is None,
        taken_bytes=0,
    )
    host_bytes = target.replicas * (target.process_bytes + stage.predicted_bytes * target.shares_host_memory)
    return host_bytes + loader.host_bytes + stage.state_bytes  # A checkpoint is a copy on the host.


def choose_phase(phase_model: PhaseModel, target: Target) -> PhasePlan:
    """The fastest plan within `hardware.memory`. Raises UserError, with remedies, if there is none."""
    hardware = phase_model.recipe.hardware
    budget = budget_bytes(hardware, target)
    plan = closest_phase(phase_model, target, 0 if hardware.memory == "min" else budget)
    if plan.predicted_bytes <= budget:
        return plan
    remedies = [
        f"\n  {change}: {format_bytes(needed)}" + ("" if needed <= budget else " (still too much)")
        for change, needed in _remedies(phase_model, target, budget, plan)
    ]
    raise UserError(
        f"{phase_model.recipe.model.name} needs at least {format_bytes(plan.predicted_bytes)} a device, and "
        f"{target.name} with hardware.memory={hardware.memory} has {format_bytes(budget)}. Give it more memory, "
        "choose a smaller model, or change the recipe:" + "".join(remedies)
    )


def closest_phase(phase_model: PhaseModel, target: Target, budget: int) -> PhasePlan:
    """The fastest plan within the budget or, if there is none, the smallest."""
    tensor_budget = target.tensor_budget(budget)
    sizes = _micro_batches(phase_model, target)
    # Where operators run one by one, joining norms across replicas costs more than recomputing does.
    native = phase_model.layout(target.replicas).norm_batch if not target.traits.lazy else None
    if budget == 0:
        sizes = sizes[-1:]
    while True:
        tracer, smaller = PhaseTracer(phase_model, target, sizes[0]), sizes[1:]
        policy, cost = CheckpointPolicy(), tracer.plain
        may_recompute = not phase_model.recipe.train.int8_activations and (not smaller or sizes[0] == native)
        may_recompute = may_recompute and phase_model.features is None
        if cost.peak_bytes > tensor_budget and may_recompute:
            policy, cost = tracer.within(tensor_budget)
        if may_recompute:
            policy, cost = _with_indexable_tensors(tracer, policy, cost)
        broken = tracer.broken_by_size(policy)
        if broken and not smaller:
            raise UserError(
                f"At a micro-batch of {sizes[0]}, {' and '.join(sorted(broken))} would get over 2^31 elements, which "
                "this torch and cuDNN index wrongly. Install torch 2.10 and cuDNN 9.15 or later, or lower "
                "train.norm_batch or train.image_size."
            )
        if not broken and (cost.peak_bytes <= tensor_budget or not smaller):
            break
        # Activations scale with the micro-batch, which rules sizes out without tracing them.
        per_sample = (tracer.plain.peak_bytes - tracer.resident.total) / sizes[0]
        sizes = [size for size in smaller if size * per_sample <= tensor_budget - tracer.resident.weights] or smaller[
            -1:
        ]
    fill_batch = 0
    if phase_model.features:
        backbone, held = phase_model.features.backbone, tracer.resident.total
        fill_batch = images_a_pass(backbone, phase_model.recipe.train.image_size, target, tensor_budget - held)
        cost = replace(cost, peak_bytes=max(cost.peak_bytes, held + fill_batch * backbone.working_bytes))
    return PhasePlan(
        micro_batch=tracer.micro_batch,
        accumulation=tracer.accumulation,
        tensor_bytes=cost.peak_bytes,
        predicted_bytes=target.predicted_bytes(cost.peak_bytes),
        weight_bytes=tracer.resident.weights,
        gradient_bytes=tracer.resident.gradients,
        optimizer_bytes=tracer.resident.optimizer,
        batch_bytes=tracer.resident.batches,
        extra_compute=round(cost.work / tracer.plain.work - 1, 3),
        policy=policy,
        pass_work=round(cost.work),
        fill_batch=fill_batch,
        **demanded(phase_model, target, tracer.micro_batch, recomputes=policy != CheckpointPolicy()),
    )


def _with_indexable_tensors(
    tracer: PhaseTracer, policy: CheckpointPolicy, cost: StepCost
) -> tuple[CheckpointPolicy, StepCost]:
    """Under a smaller budget, the largest layers run in chunks. It is halved until their tensors can be indexed."""
    while tracer.broken_by_size(policy):
        tighter, lower = tracer.within(cost.peak_bytes // 2)
        if lower.peak_bytes >= cost.peak_bytes:
            break
        policy, cost = tighter, lower
    return policy, cost


def _micro_batches(phase_model: PhaseModel, target: Target) -> list[int]:
    """The sizes worth trying, fastest first. Several groups in one pass cost a copy at every norm."""
    layout, (height, width) = phase_model.layout(target.replicas), phase_model.recipe.train.image_size
    sizes = layout.micro_batches(phase_model.recipe.hardware.micro_batch)
    largest = layout.norm_batch or _FULL_PASS_PIXELS // (height * width * phase_model.canvas.views)
    if features := phase_model.features:
        largest = layout.norm_batch or features.samples_a_pass(features.views)
    return [size for size in reversed(sizes) if size <= largest] or sizes[:1]


def _remedies(phase_model: PhaseModel, target: Target, budget: int, plan: PhasePlan) -> Iterator[tuple[str, int]]:
    """For each kind of change, the mildest that fits, or else the strongest, with the bytes that it needs."""
    recipe = phase_model.recipe
    train, (height, width) = recipe.train, recipe.train.image_size
    fixed = target.predicted_bytes(plan.state_bytes + plan.gradient_bytes)
    share = max(budget - fixed, 0) / (plan.predicted_bytes - fixed)  # Of the activations, what has room.
    groups = [size for size in range(train.norm_group - 1, 1, -1) if train.batch_size % size == 0]
    sides = [[max(32, int(side * share**0.5 * cut) // 32 * 32) for side in (height, width)] for cut in (1, 0.8)]
    kinds: dict[str, list[Any]] = {
        "hardware.micro_batch": ["auto"] if recipe.hardware.micro_batch != "auto" else [],
        "train.int8_activations": ["false"] if train.int8_activations else [],
        "train.norm_batch": [size for size in groups if size <= share * train.norm_group][:2] or groups[-1:],
        "train.image_size": [f"{rows}x{columns}" for rows, columns in sides],
        "train.freeze": [0.3, "backbone"] if train.freeze != "backbone" and not train.unfreeze_epochs else [],
    }
    if not phase_model.uses_batch_statistics:
        del kinds["train.norm_batch"]
    for key, values in kinds.items():
        found, field = None, key.removeprefix("train.")
        name = (
            f"stages.{phase_model.stage}.{field}"
            if phase_model.stage is not None and field in Stage.model_fields
            else key
        )
        for value in values:
            needed = _smallest_with(phase_model, target, {key: value})
            if needed is not None:
                found = f"{name}={value}", needed
                if needed <= budget:
                    break
        if found is not None and found[1] < plan.predicted_bytes:
            yield found


def _smallest_with(phase_model: PhaseModel, target: Target, change: dict[str, Any]) -> int | None:
    try:
        changed = PhaseModel.examine(load_recipe(phase_model.recipe, change), phase_model.encoding, phase_model.canvas)
        if "train.freeze" not in change:  # Its recipe alone doesn't say how far it has thawed.
            live = phase_model.uses_batch_statistics
            changed = replace(changed, frozen=phase_model.frozen, uses_batch_statistics=live)
        stateless = set(changed.frozen) & set(phase_model.stateless if phase_model.stage else changed.frozen)
        changed = replace(changed, stateless=tuple(stateless))
        return closest_phase(changed, target, 0).predicted_bytes
    except UserError:
        return None  # This model, or this micro-batch, does not allow the change.
