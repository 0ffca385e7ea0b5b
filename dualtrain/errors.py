"""The two kinds of failure that dualtrain reports as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Input that the user can mend. The command exits with status 2."""


class RunError(Exception):
    """A fault that ended work under way, such as a full disk. The command exits with status 1."""


def one_line(error: BaseException) -> str:
    """The start of any error's message, with no full stop."""
    kind = "" if isinstance(error, UserError | RunError) else f"{type(error).__name__}: "
    return (kind + " ".join(str(error).split("\n\n")[0].split()))[:300].rstrip(".: ")


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, with a leading space; empty if none is near."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]}?" if nearest else ""
