"""The tensors that a recipe names, by a module's name or by a pattern such as `blocks.*.attn`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from dualtrain.errors import UserError, suggest


def matching(names: list[str], patterns: Iterable[str], key: str) -> list[str]:
    """The names that match a pattern, or lie in a module that does. A pattern that matches nothing is refused."""
    found: set[str] = set()
    for pattern in patterns:
        if not (own := [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]):
            known = {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)}
            top = ", ".join(dict.fromkeys(name.split(".")[0] for name in names))
            inner = f" Did you mean *.{pattern}?" if any(fnmatchcase(name, f"*.{pattern}") for name in known) else ""
            raise UserError(
                f"{key}: the model has no {pattern}. Its parts are {top}.{inner or suggest(pattern, known)}"
            )
        found.update(own)
    return [name for name in names if name in found]
