"""What `inspect` found, as a few lines for people."""

from collections.abc import Iterator, Sequence

from dualtrain.commands.inspect.summary import InspectResult
from dualtrain.units import format_bytes

_CLASSES_TO_SHOW, _EXAMPLES = 20, 5


def inspect_text(result: InspectResult) -> str:
    sides = [f"{low} to {high} (median {middle})" for low, middle, high in (result.heights, result.widths)]
    lines = [
        f"{result.samples:,} samples of {result.images:,} images",
        f"{format_bytes(result.image_bytes)} in {result.files} file(s)",
        f"Heights {sides[0]}, widths {sides[1]}; {result.channels} channel(s) of {result.bits} bits",
        f"Columns: {', '.join(result.columns) or 'none'}",
        *_balance(result),
        _finding("Sets of equal images", [" = ".join(ids[:_EXAMPLES]) for ids in result.duplicates]),
    ]
    if result.duplicates_across_split:
        pairs = [" = ".join(ids[:_EXAMPLES]) for ids in result.duplicates_across_split]
        lines.append(_finding("Of those, in both training and validation", pairs))
    lines += [
        _finding(f"Values of {name} in both training and validation", each) for name, each in result.leaks.items()
    ]
    if result.unreadable is None or result.changed_shards is None:
        lines.append("Checksums: not checked")
    else:
        lines.append(_finding("Unreadable images", [f"{name}: {why}" for name, why in result.unreadable.items()]))
        lines.append(_finding("Shards that fail their checksum", result.changed_shards))
    return "\n".join([*lines, *result.notes, *([f"Wrote {result.sheet}"] if result.sheet else [])])


def _balance(result: InspectResult) -> Iterator[str]:
    if not result.balance:
        if result.label is None and "mask" not in result.columns:
            yield "No column named label: give data.label=NAME to count classes."
        return
    yield f"{len(result.balance):,} classes in {result.label}:"
    shown = list(result.balance.items())[:_CLASSES_TO_SHOW]
    for name, counts in shown:
        parts = "".join(f"{count:>9,} {part}" for part, count in counts.items() if part != "all")
        total = sum(counts.values())
        yield f"  {name or '(empty)':<20}{total:>9,}{total / result.samples:>8.1%}{parts}"
    if more := len(result.balance) - len(shown):
        yield f"  and {more:,} more, the smallest with {min(sum(each.values()) for each in result.balance.values())}"


def _finding(title: str, cases: Sequence[str]) -> str:
    return f"{title}: {len(cases) or 'none'}" + "".join(f"\n  {case}" for case in cases[:_EXAMPLES])
