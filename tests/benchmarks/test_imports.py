"""Most benchmarks take too long for CI, so a renaming could break one unseen."""

import ast
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
NEED_OTHER_PACKAGES = ("dualtrain.backends.xla", "benchmarks.defaults.with_fastai")


def test_each_name_that_a_benchmark_imports_from_this_repository_exists():
    wanted = {
        (node.module, alias.name)
        for path in BENCHMARKS.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in ("dualtrain", "benchmarks")
        for alias in node.names
        if not node.module.startswith(NEED_OTHER_PACKAGES)
    }
    assert ("dualtrain.data.shards", "ShardSet") in wanted
    for module, name in sorted(wanted):
        assert hasattr(import_module(module), name) or find_spec(f"{module}.{name}"), f"{module}.{name}"
