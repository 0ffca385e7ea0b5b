"""The verdict on each promise, from what runs have left. `make gpu-check` uses them too."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from dualtrain.commands.doctor.findings import Finding
from dualtrain.runs.folder import RunFolder
from dualtrain.units import format_bytes

ROUNDING = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2}
"""How far the weights of two short runs may lie apart."""
_MOST_EXCESS, _MOST_HOST_SHARE, _MOST_MISLEARNED = 1.1, 0.75, 0.25
_REPORT = "a bug report that holds this table"


def same_weights(check: str, what: str, run: Path, other: Path, precision: str = "fp32") -> Finding:
    ours, theirs = (load_file(RunFolder(str(each)).weights_file) for each in (run, other))
    gap = torch.stack([(ours[name].double() - theirs[name]).abs().max() for name in theirs]).max().item()
    text = f"{what}: weights differ by {gap:.1e}, and the limit is {ROUNDING[precision]:.0e}."
    return Finding(check, "ok", text) if gap <= ROUNDING[precision] else Finding(check, "error", text, _REPORT)


def same_learning(what: str, run: Path, reference: Path, initial: dict[str, Tensor], precision: str) -> Finding:
    """A few steps move a weight by less than 16 bits may round, so their error is also set against that move."""
    finding = same_weights("precision", what, run, reference, precision)
    ends = [load_file(RunFolder(str(each)).weights_file) for each in (run, reference)]
    ours, theirs = (torch.cat([(end[name] - start).flatten() for name, start in initial.items()]) for end in ends)
    share = ((ours - theirs).norm() / theirs.norm()).item()
    text = f"{finding.text} What was learned differs by {share:.0%}, and the limit is {_MOST_MISLEARNED:.0%}."
    holds = finding.level == "ok" and share <= _MOST_MISLEARNED
    return Finding("precision", "ok", text) if holds else Finding("precision", "error", text, _REPORT)


def equal_replicas(summaries: Iterable[dict[str, Any]]) -> Finding:
    runs = [summary["replica_checksums"] for summary in summaries]
    if len(runs[0]) == 1:
        return Finding("replicas", "skipped", "There is only one.")
    if apart := sum(len(set(checksums)) > 1 for checksums in runs):
        return Finding("replicas", "error", f"Their weights differ after {apart} of {len(runs)} runs.", _REPORT)
    return Finding("replicas", "ok", f"All {len(runs[0])} have the same weights, bit for bit, after {len(runs)} runs.")


def predicted_memory(predicted_bytes: int, peak_bytes: int | None, counted: bool = False) -> Finding:
    """A CPU's peak is `counted` from its tensors, and its prediction has no margin for a few small ones."""
    if peak_bytes is None:
        return Finding("memory", "skipped", "This device does not report its peak.")
    text = f"{format_bytes(predicted_bytes)} predicted, {format_bytes(peak_bytes)} used."
    if peak_bytes > predicted_bytes * (1.01 if counted else 1):
        return Finding("memory", "error", text, f"a lower hardware.memory, and {_REPORT}")
    if predicted_bytes > _MOST_EXCESS * peak_bytes:
        return Finding("memory", "warning", f"{text} Plans are safe here, but may be slower than they need be.")
    return Finding("memory", "ok", text)


def speed(what: str, summary: dict[str, Any], of_small_images: dict[str, Any]) -> Finding:
    """Judge a run's speed.

    On very small images the device has next to nothing to do, so a step takes what the host needs to launch it.
    """
    rate, waiting = summary["images_per_second"], _waiting_share(summary)
    launching = rate / of_small_images["images_per_second"] * (1 - _waiting_share(of_small_images))
    share = min(1, waiting + launching)
    text = f"{what}: {rate:.1f} images/s. The host's share is at most {share:.0%}, of which {waiting:.0%} is for data."
    if share > _MOST_HOST_SHARE:
        return Finding(
            "speed", "error", text, "more free CPU cores; hardware.profile=true shows where a step's time goes"
        )
    return Finding("speed", "ok", text)


def _waiting_share(summary: dict[str, Any]) -> float:
    waiting, training = (summary["seconds"][purpose] for purpose in ("waiting for data", "training"))
    return waiting / (waiting + training)
