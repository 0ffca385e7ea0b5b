"""Ranges of an S3 file through a URL that is signed once for many reads.

botocore builds and signs each request anew, with several times the CPU time of a plain HTTP request, on hosts whose
few cores are needed for decoding: see benchmarks/remote.py.
"""

import time

from dualtrain.system.clients import signed_url, signed_url_client

RENEW_SECONDS = 300
MOST_MISSES = 8


class SignedReader:
    """A shortcut that raises nothing. On None the caller asks the S3 client, which knows all of the user's settings."""

    def __init__(self, address: str) -> None:
        self._address, self._http = address, signed_url_client()
        self._url: str | None = None
        self._renew_at = 0.0
        self._misses = 0

    def read(self, offset: int, length: int) -> bytes | None:
        try:
            url = self._current_url()
            if url is None:
                return None
            data = self._http.cat_file(url, start=offset, end=offset + length)
        except Exception:  # If the fault lasts, the S3 client reports it, and without the signature.
            data = b""
        self._misses = 0 if len(data) == length else self._misses + 1
        return data if len(data) == length else None

    def _current_url(self) -> str | None:
        if time.monotonic() >= self._renew_at:
            self._renew_at, self._misses = time.monotonic() + RENEW_SECONDS, 0
            self._url = signed_url(self._address, valid_seconds=3 * RENEW_SECONDS)
        # A store that wants more than a URL, such as a key in a header, is not asked twice for every image.
        return self._url if self._misses < MOST_MISSES else None
