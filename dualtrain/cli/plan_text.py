"""A plan as a few lines for people."""

from dualtrain.commands.plan import PlanResult
from dualtrain.planning.plan import PhasePlan
from dualtrain.units import format_bytes


def plan_text(result: PlanResult) -> str:
    plan, speed = result.plan, result.speed
    lines = [f"{plan.target.name}: {plan.target.replicas} replica(s) in {plan.target.traits.precision}"]
    for stage, outline in zip(plan.stages, plan.outlines, strict=True):
        if len(plan.stages) > 1:
            size = "x".join(map(str, outline["image_size"]))
            lines.append(
                f"\n{outline['title']}: {size} px, batch {outline['batch_size']}, {outline['frozen']} tensors frozen"
            )
        lines += filter(None, [outline["feature_cache"], *_stage_lines(stage, plan.budget_bytes)])
    if (
        plan.target.traits.gpu
        and plan.target.traits.compiles
        and plan.hardware.trial
        and plan.hardware.compile == "auto"
    ):
        lines.append("A long run first tries speed-ups on its card. hardware.compile=true shows the compiled plan.")
    lines.append(f"Host RAM: about {format_bytes(plan.host_bytes)}")
    if speed is not None:
        hours = " Give --samples for the hours."
        if speed.hours_per_epoch is not None:
            hours = f" {speed.hours_per_epoch:.3g} hours an epoch, {speed.hours_per_run:.3g} hours for the run."
        lines.append(f"Measured without loading and validation: {speed.images_per_second:.1f} images/s.{hours}")
    return "\n".join(lines)


def _stage_lines(stage: PhasePlan, budget_bytes: int) -> list[str]:
    sizes = {
        "weights": stage.weight_bytes,
        "gradients": stage.gradient_bytes,
        "optimizer state": stage.optimizer_bytes,
        "input batches": stage.batch_bytes,
        "activations": stage.activation_bytes,
        "overhead": stage.predicted_bytes - stage.tensor_bytes,
        "total": stage.predicted_bytes,
        "available": budget_bytes,
    }
    return [
        f"Micro-batch {stage.micro_batch}, accumulation {stage.accumulation}" + stage.describe_speedups(),
        f"Recomputes {stage.policy.describe()}: about {stage.extra_compute:.0%} extra compute",
        "Memory per device:",
        *(f"  {name:<16}{format_bytes(size):>10}" for name, size in sizes.items()),
    ]
