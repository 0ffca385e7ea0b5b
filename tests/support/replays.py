"""What a launcher runs to try `Replay` itself. Each function returns plain values."""

import contextlib
import copy
import io

import timm
import torch
import torch.nn.functional as F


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


def resize_on_the_cpu(backend):
    def resize(values):
        return F.interpolate(values.view(1, 1, 2, 2), (3, 3), mode="bicubic", antialias=True).sum()[None]

    replayed = backend.replayed(resize, [], "a pass")
    return _said(lambda: [round(replayed(backend.constant([call] * 4)).cpu().item(), 3) for call in range(4)])


def resize_positions(backend):
    """For images of another size than a ViT's own: the largest error of its tokens and of its positions' gradient."""
    from torch_xla.debug import metrics

    model = timm.create_model("test_vit", img_size=64, dynamic_img_size=True, depth=1)
    placed = copy.deepcopy(model).to(backend.device)
    backend.adapt(placed)
    patches, results = torch.randn(2, 3, 7, model.embed_dim), []
    metrics.clear_counters()
    for each, device in ((model, "cpu"), (placed, backend.device)):
        tokens = each._pos_embed(patches.to(device))
        (gradient,) = torch.autograd.grad(tokens.square().sum(), each.pos_embed)
        results.append(torch.cat([tokens.flatten(), gradient.flatten()]).cpu())
    fallbacks = [name for name in metrics.counter_names() if name.startswith("aten::")]
    return (results[0] - results[1]).abs().max().item(), fallbacks


def all_of_them(backend):
    changes = {how: change(how, backend) for how in ("number", "branch", "tensor", "cache")}
    resized = {"fallback": resize_on_the_cpu(backend), "positions": resize_positions(backend)}
    return {"counted": count_traces(backend), **changes, **resized, "missing": without_a_call(backend)}


if __name__ == "__main__":
    import json

    from dualtrain.backends.xla.launcher import XlaLauncher
    from tests.support import replays

    print(json.dumps(XlaLauncher("fp32").launch(replays.all_of_them)))
