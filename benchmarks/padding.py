"""The tensors of an HLO text that a TPU's tiles of 8 by 128 would blow up."""

import math
import re

_RESULT = re.compile(r" = (pred|[a-z]+(\d+))\[([\d,]+)\]\S* ([\w-]+)\(")
_MOST_BYTES, _MOST_GROWTH = 256e6, 4


def padded_tensors(hlo: str) -> dict[str, int]:
    """Their padded bytes, by their type and shape. A gather's is marked."""
    found = {}
    for kind, bits, sizes, operation in _RESULT.findall(hlo):
        if "," not in sizes:  # A vector has no two axes to pad: its tiles are 1024 in a row.
            continue
        *outer, rows, lanes = map(int, sizes.split(","))
        item = max(1, int(bits or 8) // 8) * math.prod(outer)
        padded = item * math.ceil(rows / 8) * 8 * math.ceil(lanes / 128) * 128
        if padded > max(_MOST_BYTES, _MOST_GROWTH * item * rows * lanes):
            found[f"{'gather of ' if operation == 'gather' else ''}{kind}[{sizes}]"] = padded
    return found
