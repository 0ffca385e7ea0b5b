"""What a launcher runs to try `Replay` itself. Each function returns plain values."""

import contextlib
import io

import torch


def _said(work):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        return work(), said.getvalue()


def count_traces(backend):
    """300 calls that add their argument to a total. The graph is launched, and its buffer reused."""
    total, traces = backend.constant([0.0] * 3), []

    def add(values):
        traces.append(None)
        total.add_(values * 2)
        return total.sum()[None]

    replayed = backend.replayed(add, [total], "adding")
    results = [replayed(backend.constant([call, 0, 1])).cpu().item() for call in range(300)]
    return results, total.cpu().tolist(), len(traces)


def change(how, backend):
    """Nine calls of a function that changes after the second."""
    module, factor = torch.nn.Module(), [3.0]

    def function(values):
        if how == "tensor":
            module.kept = values + getattr(module, "kept", 0)
            return module.kept * 1
        if how == "cache" and not hasattr(module, "kept"):
            module.kept = values * 0 + 3
        return (
            values * (module.kept if how == "cache" else factor[0])
            if how != "branch" or factor[0] == 3
            else values.exp()
        )

    def work():
        replayed, results = backend.replayed(function, [], "a pass"), []
        for call in range(9):
            factor[0] = 3.0 if call < 3 else 5.0
            results.append(round(replayed(backend.constant([2.0, 2])).cpu()[0].item(), 2))
        return results

    return _said(work)


def without_a_call(backend):
    from dualtrain.backends.xla import replay

    replay._CALLS += " _no_such_call"
    return _said(
        lambda: backend.replayed(lambda values: values + 1, [], "a pass")(backend.constant([1, 2])).cpu().tolist()
    )


def all_of_them(backend):
    changes = {how: change(how, backend) for how in ("number", "branch", "tensor", "cache")}
    return {"counted": count_traces(backend), **changes, "missing": without_a_call(backend)}


if __name__ == "__main__":
    import json

    from dualtrain.backends.xla.launcher import XlaLauncher
    from tests.support import replays

    print(json.dumps(XlaLauncher("fp32").launch(replays.all_of_them)))
