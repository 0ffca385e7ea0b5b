"""The two kinds of failure that dualtrain reports as one message, without a traceback."""

import difflib
from collections.abc import Iterable

from dualtrain.redaction import redacted

_LINE_CHARACTERS, _MESSAGE_CHARACTERS = 1200, 8000


class _Message(Exception):
    def __init__(self, message: object = "") -> None:
        super().__init__(readable_length(str(message)))


class UserError(_Message):
    """Input that the user can mend. The command exits with status 2."""


class RunError(_Message):
    """A fault that ended work under way, such as a full disk. The command exits with status 1."""


class Diverged(RunError):
    """The numbers are no longer finite, and the same command would end so again."""


class Shortage(RunError):
    """A device ran out of memory where the step can't be redone. All replicas may start again, with less."""

    phase = 0
    tensor_bytes = 0
    """Of the plan that did not fit."""


def shortened(text: str, limit: int = 60) -> str:
    """Leave out the middle of a long text, and the secrets in its addresses."""
    text = redacted(text)
    return text if len(text) <= limit else f"{text[: limit * 2 // 3]}...{text[3 - limit // 3 :]}"


def readable_length(message: str) -> str:
    """A message may quote the user's text, of any length. Its cause is at the start, and its remedy at the end."""
    return shortened("\n".join(shortened(line, _LINE_CHARACTERS) for line in message.split("\n")), _MESSAGE_CHARACTERS)


def quoted(texts: Iterable[str], most: int = 6) -> str:
    """The first few, for a message."""
    every = list(texts)
    more = f" and {len(every) - most:,} more" if len(every) > most else ""
    return ", ".join(repr(shortened(text)) for text in every[:most]) + more


def one_line(error: BaseException) -> str:
    """The start of any error's message, with no full stop."""
    kind = "" if isinstance(error, UserError | RunError) else f"{type(error).__name__}: "
    return (kind + " ".join(redacted(str(error)).split("\n\n")[0].split()))[:300].rstrip(".: ")


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, with a leading space; empty if none is near."""
    by_folded = {shortened(candidate.casefold(), 200): candidate for candidate in known}
    nearest = difflib.get_close_matches(shortened(name.casefold(), 200), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]}?" if nearest else ""
