"""Trying a read or a write again, after pauses that grow."""

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

from dualtrain.errors import UserError
from dualtrain.redaction import redacted

Result = TypeVar("Result")
PAUSES = (0.05, 0.2, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
"""In seconds. Each is drawn from its upper half, so that many readers do not return at once."""

_ANSWERS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_ANSWER_RETRIES = 4
_DENIALS = ("NoCredentialsError", "PartialCredentialsError", "DefaultCredentialsError")


class GaveUp(OSError):
    """A fault that more tries would not mend."""


def retrying(work: Callable[[], Result], address: str, *, known_to_exist: bool = False) -> Result:
    """Do the work, and try again after a passing fault. Raises OSError, whatever the client raised.

    `Not found` and `denied` are answers, and are raised at once. Of a file that is `known_to_exist` they are
    doubted for a moment, since a mounted drive says so while it reconnects.
    """
    attempt = 0
    while True:
        try:
            return work()
        except (GaveUp, UserError, MemoryError):
            raise
        except Exception as raised:  # Each client has its own types, and few of them are OSErrors.
            error, has_secret = _as_os_error(raised), redacted(address) != address
            if has_secret:  # A client's own error may quote the address, and a traceback would print that.
                error = OSError(error.errno, redacted(reason(error)))
            is_answer = isinstance(error, _ANSWERS) or error.errno in (errno.ENAMETOOLONG, errno.ELOOP)
            if is_answer and not known_to_exist:
                raise error from None
            if attempt >= min(len(PAUSES), _ANSWER_RETRIES if is_answer else len(PAUSES)):
                message = f"{reason(error)} (tried {redacted(address)} {attempt + 1} times)"
                raise GaveUp(message) from (None if has_secret else raised)
        time.sleep(PAUSES[attempt] * random.SystemRandom().uniform(0.5, 1))
        attempt += 1


def reason(error: OSError) -> str:
    return error.strerror or str(error)


def _as_os_error(error: BaseException) -> OSError:
    # fsspec's HTTP client reports every failure to get a file's size as FileNotFoundError, even a 503.
    cause = error.__cause__
    if isinstance(error, FileNotFoundError) and cause is not None and not hasattr(cause, "response"):
        error = cause
    status = getattr(error, "status", None) or getattr(error, "code", None)
    if status in (404, 410) or (isinstance(error, FileNotFoundError) and not error.strerror):
        return FileNotFoundError(errno.ENOENT, "No such file or directory")
    # gcsfs gives a 403 no type or code of its own.
    if status in (401, 403) or type(error).__name__ in _DENIALS or str(error).startswith("Forbidden: "):
        words = " ".join(str(getattr(error, "message", error)).split())
        return PermissionError(errno.EACCES, f"Access denied ({words})")
    if isinstance(error, OSError) and str(error):
        return error
    return OSError(f"{type(error).__name__}: {error}")
