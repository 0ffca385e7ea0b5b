"""Whether the GPUs can add up a tensor between them. Where peer-to-peer copies are broken, NCCL hangs instead."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from dualtrain.commands.doctor.findings import Finding

_WITHOUT_PEER_COPIES = "NCCL_P2P_DISABLE"
_POLL_SECONDS = 0.1


def check_collective(ranks: int, timeout: float, library: str = "nccl") -> Finding:
    fault = _first_fault(ranks, timeout, library, {})
    if fault is None:
        return Finding("collective", "ok", f"{ranks} GPUs added up a tensor between them.")
    text = f"{ranks} GPUs fail to add up a tensor between them: {fault}."
    is_untried = os.environ.get(_WITHOUT_PEER_COPIES) != "1"
    if is_untried and _first_fault(ranks, timeout, library, {_WITHOUT_PEER_COPIES: "1"}) is None:
        text += " They succeed without peer-to-peer copies."
        return Finding("collective", "error", text, f"export {_WITHOUT_PEER_COPIES}=1")
    remedy = "hardware.replicas=1, to train on one; NCCL_DEBUG=INFO dualtrain train ... shows where NCCL stops"
    return Finding("collective", "error", f"{text} They also fail without peer-to-peer copies.", remedy)


def _first_fault(ranks: int, timeout: float, library: str, variables: dict[str, str]) -> str | None:
    """No rank outlives this call: one that hangs would keep its GPU busy."""
    with tempfile.TemporaryDirectory(prefix="dualtrain-") as folder, ExitStack() as stack:
        logs, children = [Path(folder, f"rank-{rank}.log") for rank in range(ranks)], []
        for rank, log in enumerate(logs):
            place = [library, f"{folder}/meeting", str(rank), str(ranks)]
            child = subprocess.Popen(
                [sys.executable, "-m", "dualtrain.backends.probes", "collective", *place],
                stdout=subprocess.DEVNULL,
                stderr=stack.enter_context(log.open("w")),
                env=os.environ | variables,
            )
            stack.callback(child.wait)
            stack.callback(child.kill)
            children.append(child)
        deadline = time.monotonic() + timeout
        while None in (statuses := [child.poll() for child in children]) and not any(statuses):
            if time.monotonic() > deadline:
                return f"no answer within {timeout:g} s"
            time.sleep(_POLL_SECONDS)
        return next((_last_words(log, status) for log, status in zip(logs, statuses, strict=True) if status), None)


def _last_words(log: Path, status: int) -> str:
    """torch's own warnings about the unfinished group follow the error."""
    lines = [line for line in log.read_text(errors="replace").splitlines() if line.strip() and "]:[W" not in line]
    return lines[-1][:300].rstrip(".") if lines else f"exit status {status}"
