"""Yes and no, as tables spell them."""

from dualtrain.data.tables.numbers import read_numbers

_YES = "yes y true t present positive pos + x \u2713 \u2714 \u2611 \u2705 ja wahr oui vrai si s\u00ed sim verdadero"
_NO = "no n false f absent negative neg - \u2610 \u2717 \u2718 \u274c nein falsch non faux n\u00e3o falso"
_WORDS = dict.fromkeys(_YES.split(), 1.0) | dict.fromkeys(_NO.split(), 0.0)


def read_presence(texts: list[str]) -> list[float] | None:
    """1 or 0 for each of a column's distinct cells, or None unless each says yes or no."""
    words = {text.strip().casefold() for text in texts}
    # Y, N and X are three classes, and so are T, F and N.
    if len(words & set("ytnfx")) > 2 or ("x" in words and len(words) > 2):
        return None
    values = [
        _WORDS.get(text.strip().casefold(), value) for text, value in zip(texts, read_numbers(texts), strict=True)
    ]
    return [float(value or 0) for value in values] if texts and set(values) <= {0, 1} else None
