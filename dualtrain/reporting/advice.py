"""What a run's own measurements suggest."""

from collections.abc import Iterator
from typing import Any

from dualtrain.units import format_bytes

_NOTICEABLE_SECONDS = 10


def advice(summary: dict[str, Any], plan: dict[str, Any], rows: list[dict[str, Any]]) -> list[str]:
    return [*_on_time(summary.get("seconds", {})), *_on_memory(plan), *_on_learning(summary, rows)]


def remedy_for_overflow(precision: str, requested: str) -> str:
    """`auto` takes fp16 only on a card that emulates bf16, whose convolutions then bypass cuDNN."""
    anew = "start a new run with a lower train.lr, a longer warm-up or train.clip_grad."
    if precision == "fp32":
        return anew
    bf16 = " (or bf16, on a GPU from compute capability 8)" if precision == requested == "fp16" else ""
    return f"add hardware.precision=fp32{bf16}, or {anew}"


def _on_time(seconds: dict[str, float]) -> Iterator[str]:
    total, waiting = sum(seconds.values()), seconds.get("waiting for data", 0)
    stepping = waiting + seconds.get("training", 0)
    if waiting > max(0.15 * stepping, _NOTICEABLE_SECONDS):
        yield (
            f"Steps waited for data {waiting / stepping:.0%} of their time: pack smaller or as JPEG, use more cores, "
            "or set hardware.cache for data in a bucket."
        )
    remedies = {
        "validation": (0.25, "hold out fewer samples, with more folds"),
        "checkpoints": (0.05, "raise run.checkpoint_every, or move run.dir to a faster disk"),
        "first steps": (0.25, "they compile, so use fewer stages or hardware.compile=false"),
    }
    for purpose, (share, remedy) in remedies.items():
        if seconds.get(purpose, 0) > max(share * total, _NOTICEABLE_SECONDS):
            yield f"{purpose.capitalize()} took {seconds[purpose] / total:.0%} of the time: {remedy}."


def _on_memory(plan: dict[str, Any]) -> Iterator[str]:
    extra = max((stage["extra_compute"] for stage in plan.get("stages", [])), default=0)
    if extra >= 0.1:
        yield (
            f"Fitting into {format_bytes(plan['budget_bytes'])} costs an estimated {extra:.0%} more compute: more "
            "memory, a frozen prefix or a smaller train.norm_batch would save that."
        )


def _on_learning(summary: dict[str, Any], rows: list[dict[str, Any]]) -> Iterator[str]:
    if dropped := summary.get("dropped_steps"):
        yield f"{dropped} steps were not finite and were dropped: lower train.lr, or set train.clip_grad."
    if unreadable := summary.get("unreadable_reads"):
        yield f"{unreadable} training images could not be read: `dualtrain inspect` lists them."
    checks = [row for row in rows if row["kind"] == "validation"]
    losses = [row["loss"] for row in checks if row.get("loss") is not None]
    if len(losses) < 3 or summary.get("status") != "finished":
        return
    if losses[-1] > 1.1 * min(losses):
        yield (
            f"The validation loss ended {losses[-1] / max(min(losses), 1e-12) - 1:.0%} above its lowest: augment more, "
            "train for fewer epochs, or set train.final_weights=best."
        )
    elif losses[-1] < 0.95 * losses[-2]:
        yield f"The validation loss still fell by {1 - losses[-1] / losses[-2]:.0%} in the last epoch: try more epochs."
