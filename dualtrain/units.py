"""Sizes and durations, as people type and read them."""

import re

_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_BYTES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"(\d{1,18}(?:\.\d*)?|\.\d+)"


def parse_bytes(text: str) -> int:
    match = re.fullmatch(rf"{_NUMBER}\s*([a-z]+)", text.strip().lower())
    if not match or match[2] not in _BYTES or float(match[1]) == 0:
        raise ValueError("expected a size with its unit, such as 4.7GB or 512MiB")
    return round(float(match[1]) * _BYTES[match[2]])


def parse_seconds(text: str) -> float:
    compact = text.replace(" ", "").lower()
    part = rf"{_NUMBER}([dhms])"
    if not re.fullmatch(f"(?:{part})+", compact):
        raise ValueError("expected a duration with its units, such as 8h30m or 90s")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, compact))


def format_bytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def format_number(value: object) -> str:
    """The shortest text that reads back as this number, be it a float32 or a float64."""
    return str(value).removesuffix(".0")


def format_figure(value: float) -> str:
    """A metric or a loss, whatever its scale."""
    return f"{value:.4f}" if value == 0 or 0.01 <= abs(value) < 1e6 else f"{value:.4g}"


def format_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {format_figure(value)}" for name, value in metrics.items())


def format_seconds(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02d}m" if minutes >= 60 else f"{minutes}m{rest:02d}s"
