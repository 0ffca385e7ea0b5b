"""A function's name with arguments from the recipe, checked against what the function takes."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from dualtrain.errors import UserError, shortened, suggest


class Call(str):
    """A name that carries arguments. Its text is the name, or a label where one name is used twice."""

    name: str
    args: dict[str, Any]

    @classmethod
    def of(cls, name: str, args: dict[str, Any], label: str | None = None) -> "Call":
        call = cls(label or name)
        call.name, call.args = name, args
        return call

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and (not isinstance(other, Call) or self.args == other.args)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def name_of(text: str) -> str:
    return text.name if isinstance(text, Call) else text


def args_of(text: str) -> dict[str, Any]:
    return text.args if isinstance(text, Call) else {}


def check_arguments(
    function: Callable[..., Any], args: dict[str, Any], what: str, positional: int, keywords: tuple[str, ...] = ()
) -> None:
    """Beside `args`, it is called with so many `positional` arguments, and with these `keywords`."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # One that is written in C may have none.
        return
    parameters = list(signature.parameters.values())
    free = [
        each.name
        for place, each in enumerate(parameters)
        if each.name not in keywords
        and (each.kind == each.KEYWORD_ONLY or (each.kind == each.POSITIONAL_OR_KEYWORD and place >= positional))
    ]
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
    for name, value in args.items():
        if name in keywords or not (name in free or takes_any):
            raise UserError(
                f"{what} takes no argument {name}. It takes {', '.join(free) or 'none'}.{suggest(name, free)}"
            )
        if name in free and (problem := _unsuited(function, signature.parameters[name], value)):
            raise UserError(f"{what}: {name} is {shortened(repr(value))}: {problem}.")
    try:
        signature.bind(*[None] * positional, **dict.fromkeys(keywords), **args)
    except TypeError as error:
        raise UserError(
            f"{what} can't be called so: {error}. Give its own arguments in `args`. docs/plugins.md lists the others."
        ) from None


def _unsuited(function: Callable[..., Any], parameter: inspect.Parameter, value: Any) -> str | None:
    """By its annotation, or else by whether its default is a number or a truth value."""
    with suppress(NameError, TypeError, KeyError, PydanticUserError):  # Then the annotation says nothing we can check.
        try:
            meant = TypeAdapter(get_type_hints(function, include_extras=True)[parameter.name]).validate_python(value)
        except ValidationError as error:
            return error.errors()[0]["msg"].replace("Input should be", "expected")
        # It is passed as it is, so `n` would be true, and 3.0 no index.
        differs = isinstance(value, str | float) and isinstance(meant, int | float) and type(meant) is not type(value)
        return (
            {bool: "expected true or false", int: "expected a whole number"}.get(type(meant), "expected a number")
            if differs
            else None
        )
    if isinstance(value, str) and isinstance(parameter.default, int | float):
        return "expected true or false" if isinstance(parameter.default, bool) else "expected a number"
    return None
