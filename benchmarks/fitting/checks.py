"""What restoring a forward pass's state, and checking each recomputation, add to a training step.

    .venv/bin/python -m benchmarks.fitting.checks

Steps of one process differ by more than that, so this takes the time spent within those functions. It exits with 1 if
their share is 3% or more.
"""

import sys
import time
from collections.abc import Callable
from functools import wraps
from typing import Any

import timm
import torch

import dualtrain
from dualtrain.memory.apply import chunking_check, patching, recompute, snapshot

BATCH, SIDE, STEPS, LIMIT = 4, 256, 2, 0.03
CASES = [("resnet18", 0.7), ("efficientnet_b0", 0.3), ("efficientnet_b0", 0.2), ("convnext_atto", 0.4)]
"""Each with its budget, as a share of the plain bytes."""
_TIMED = {
    recompute.ForwardState: ("__init__", "end_forward", "require_same_weights"),
    recompute: ("_copies", "_assign"),
    snapshot.Snapshot: ("__init__", "is_current", "fingerprint", "_copied", "_fill", "_rewind"),
    recompute.Samples: ("keep", "compare"),
    chunking_check: ("can_chunk", "can_cut", "layers_of"),
    patching: ("layers_of",),
}


class Stopwatch:
    def __init__(self) -> None:
        self.seconds, self._is_running = 0.0, False

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            if self._is_running:
                return function(*args, **kwargs)
            self._is_running, start = True, time.process_time()
            try:
                return function(*args, **kwargs)
            finally:
                self._is_running, self.seconds = False, self.seconds + time.process_time() - start

        return run


def main() -> int:
    watch, shares = Stopwatch(), []
    for owner, names in _TIMED.items():
        for name in names:
            setattr(owner, name, watch.timed(getattr(owner, name)))
    print("| Model | Step, ms | Checks, ms | Share | Plan |")
    for name, share in CASES:
        model, images = timm.create_model(name), torch.randn(BATCH, 3, SIDE, SIDE)
        plain = dualtrain.fit_memory(model, (images,), "1TB").plain_bytes
        least = dualtrain.fit_memory(model, (images,), "min").tensor_bytes
        plan = dualtrain.fit_memory(model, (images,), max(int(share * plain), least))
        model(images).sum().backward()  # The first call of a chunked block traces it again.
        watch.seconds, start = 0, time.process_time()
        for _ in range(STEPS):
            model(images).sum().backward()
        step, checks = (time.process_time() - start) / STEPS, watch.seconds / STEPS
        shares.append(checks / (step - checks))
        print(f"| {name} | {step * 1e3:.0f} | {checks * 1e3:.0f} | {shares[-1]:.1%} | {plan} |")
    return int(max(shares) >= LIMIT)


if __name__ == "__main__":
    sys.exit(main())
