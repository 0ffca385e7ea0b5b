"""Live tensor bytes from the CPU allocator's own events, which shares nothing with dualtrain's estimator."""

import gc
from collections import defaultdict

from torch.profiler import ProfilerActivity, profile


def allocated_peak(work):
    """The most bytes that `work` held at once. A kernel's scratch space, freed before it returns, is left out."""
    gc.collect()  # Or an earlier test's tensors might be freed meanwhile, and be subtracted.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        work()
    events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    busy_until, changes = 0, defaultdict(int)
    for event in events:
        if event.name().startswith(("aten::", "dualtrain::")) and event.start_ns() >= busy_until:
            busy_until = event.start_ns() + event.duration_ns()
        elif event.name() == "[memory]":
            changes[max(busy_until, event.start_ns())] += event.nbytes()
    live = peak = 0
    for _, change in sorted(changes.items()):
        live += change
        peak = max(peak, live)
    return peak
