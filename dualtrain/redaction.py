"""Taking the tokens and passwords out of addresses, before they are shown or stored."""

import re
from typing import Any

HIDDEN = "REDACTED"
# An address that has been through pathlib has only one slash.
_ADDRESS = re.compile(r"\b(?P<scheme>[A-Za-z][A-Za-z0-9+.-]{1,20}://?)(?P<rest>[^\s\"<>]+)")
_PASSWORD = re.compile(r"^[^/:@?]*:(?!\d*(/|$|\?))[^?]*@")
_USER = re.compile(r"^[^/?]*@")
_NO_SECRETS = ("alt", "dl", "download", "format", "generation", "raw", "versionid")
_AFTER_AN_ADDRESS = ".,:;)]}'"


def redacted(text: str) -> str:
    """Replace the password and the query's values of each address in the text. Any name may stand for a token."""
    return _ADDRESS.sub(_redacted_address, text) if ":/" in text else text


def redacted_values(content: Any) -> Any:
    """The same for all text in some JSON."""
    if isinstance(content, dict):
        return {key: redacted_values(value) for key, value in content.items()}
    if isinstance(content, list):
        return list(map(redacted_values, content))
    return redacted(content) if isinstance(content, str) else content


def _redacted_address(match: re.Match[str]) -> str:
    rest, is_http = match["rest"].rstrip(_AFTER_AN_ADDRESS), match["scheme"].lower().startswith("http")
    ending = match["rest"][len(rest) :]
    rest = _PASSWORD.sub(f"{HIDDEN}@", rest)
    # Over HTTP a token may stand in the place of the user. Elsewhere that is a name, as in abfs://container@account.
    place, mark, query = (_USER.sub(f"{HIDDEN}@", rest) if is_http else rest).partition("?")
    if query and (is_http or "=" in query):  # Otherwise the ? is part of a pattern.
        query = "&".join(map(_redacted_parameter, query.split("&")))
    return match["scheme"] + place + mark + query + ending


def _redacted_parameter(parameter: str) -> str:
    name, _, value = parameter.partition("=")
    return parameter if name.lower() in _NO_SECRETS else f"{name}={HIDDEN}" if value.strip("=") else HIDDEN
