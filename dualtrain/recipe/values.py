"""The kinds of value in a recipe. YAML hands every scalar over as text, and these give it its type."""

import math
import re
from collections.abc import Sequence
from os import PathLike
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
)

from dualtrain.arguments import Call, args_of, name_of
from dualtrain.errors import UserError
from dualtrain.units import parse_bytes, parse_seconds

MAX_COUNT, MAX_STEP, MAX_SIDE = 1_000_000, 10**12, 65_536
TRUTH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def expecting(description: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"expected {description}") from None

    return WrapValidator(validate)


def _typed(value: Any) -> Any:
    """For values that the schema has no type for: text that reads as a number or a truth value is one."""
    if isinstance(value, list | tuple):
        return [_typed(item) for item in value]
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[+-]?\d+", value):
        if len(value) > 20:
            raise ValueError("a number has at most 20 digits")
        return int(value)
    if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", value):
        return float(value)
    return None if value == "None" else TRUTH_WORDS.get(value.lower(), value)  # Some of timm's options take "none".


def _sides(value: Any) -> Any:
    if isinstance(value, str) and "x" in value.lower():
        return value.lower().split("x")
    return value if isinstance(value, list | tuple) else (value, value)


def _ascending(pair: tuple[float, float]) -> tuple[float, float]:
    if pair[0] > pair[1]:
        raise ValueError("the smaller number comes first")
    return pair


def _freeze(value: Any) -> Any:
    value = _typed(value) if isinstance(value, str) else value
    if isinstance(value, str):
        return value if value == "backbone" else [value]
    is_count = type(value) is int and value >= 0
    is_fraction = type(value) is float and math.isfinite(value) and 0 <= value < 1
    is_names = isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)
    if not (is_count or is_fraction or is_names):
        raise ValueError("expected a count, a fraction below 1, names or patterns of modules, or backbone")
    return value


def _size_or(*words: str) -> AfterValidator:
    def validate(text: str) -> str:
        if text not in words:
            parse_bytes(text)
        return text

    return AfterValidator(validate)


def _duration(text: str) -> str:
    parse_seconds(text)
    return text


def listed(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


def sources_or_text(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    """A lone path stays text. Anything else becomes a list of sections."""
    if isinstance(value, str) and value:
        return value
    entries = [{"path": str(entry)} if isinstance(entry, str | PathLike) else entry for entry in listed(value)]
    if not entries or value is None:
        raise ValueError("expected a path or a list of paths")
    try:
        return handler(entries)
    except ValidationError as error:
        problem = error.errors()[-1]  # Those before it say that a list is not text.
        where = "".join(f", {part}" for part in problem["loc"][2:])
        raise ValueError(f"entry {int(problem['loc'][1]) + 1}{where}: {problem['msg'].lower()}") from None


def _called(value: Any) -> str:
    """Without arguments, a name stays plain text."""
    if isinstance(value, str) and value:
        return value
    entry = value if isinstance(value, dict) else {}
    name, args = entry.get("name"), entry.get("args") or {}
    if not (name and isinstance(name, str) and isinstance(args, dict) and entry.keys() <= {"name", "args"}):
        raise ValueError("expected a name, or {name: NAME, args: {KEY: VALUE}}")
    return Call.of(name, {str(key): _typed(each) for key, each in args.items()}) if args else name


def _as_written(name: str) -> Any:
    return {"name": name_of(name), "args": args_of(name)} if args_of(name) else name


def args_apart(section: Any, name_key: str, args_key: str) -> Any:
    """Move a name's arguments to the key that holds them, since they may also be written beside the name."""
    if not isinstance(section, dict) or not isinstance(section.get(name_key), dict):
        return section
    call = _called(section[name_key])
    return section | {name_key: name_of(call), args_key: (section.get(args_key) or {}) | args_of(call)}


def _one_or_more(value: Any) -> Any:
    return [] if value is None else listed(value)


def _written_as(*types: str) -> WithJsonSchema:
    """For editors, where more forms are accepted than the checked value has."""
    return WithJsonSchema({"type": list(types)})


Name = Annotated[str, Field(min_length=1)]
Text = Annotated[str, _written_as("string", "number", "boolean")]
Names = Annotated[list[Name], Field(min_length=1), BeforeValidator(listed), _written_as("string", "array")]
NameList = Annotated[
    list[Name],
    BeforeValidator(_one_or_more),
    _written_as("string", "array", "null"),
]
Named = Annotated[str, PlainValidator(_called), PlainSerializer(_as_written), _written_as("string", "object")]
NamedList = Annotated[list[Named], BeforeValidator(_one_or_more), _written_as("string", "object", "array", "null")]
Scales = Annotated[list[float], Field(min_length=1), BeforeValidator(listed), _written_as("number", "array")]
Chance = Annotated[float, Field(ge=0, le=1)]
Columns = Annotated[Name | Annotated[list[Name], Field(min_length=1)], expecting("a column or a list of columns")]
Share = Annotated[float, Field(gt=0, le=1)]
CountOrAuto = Annotated[
    Literal["auto"] | Annotated[int, Field(ge=1, le=MAX_COUNT)],
    expecting(f"auto, or a positive whole number up to {MAX_COUNT:,}"),
]
WorkersOrAuto = Annotated[
    Literal["auto"] | Annotated[int, Field(ge=1, le=4096)], expecting("auto, or a positive whole number up to 4,096")
]
_Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
Switch = Annotated[Literal["auto"] | bool, expecting("auto, true or false")]
ImageSize = Annotated[
    tuple[_Side, _Side],
    BeforeValidator(_sides),
    expecting(f"pixels: N or [height, width], up to {MAX_SIDE:,}"),
    _written_as("integer", "string", "array"),
]
ShareRange = Annotated[
    tuple[Share, Share], expecting("[low, high], both above 0 and at most 1"), AfterValidator(_ascending)
]
Margin = Annotated[
    tuple[Annotated[float, Field(ge=0, lt=1.5)], Annotated[float, Field(ge=0, lt=1.5)]],
    BeforeValidator(_sides),
    expecting("radians from 0 to 1.5: one number or [low, high]"),
    _written_as("number", "array"),
    AfterValidator(_ascending),
]
Arguments = Annotated[dict[str, Any], BeforeValidator(_typed)]
Freeze = Annotated[
    int | float | Literal["backbone"] | list[str], BeforeValidator(_freeze), _written_as("number", "string", "array")
]
Size = Annotated[str, _size_or()]
DiskRoom = Annotated[str, _size_or("auto", "off")]
HostMemory = Annotated[str, _size_or("auto")]
DeviceMemory = Annotated[str, _size_or("auto", "min")]
Duration = Annotated[str, AfterValidator(_duration)]
ImageSizeLike = int | str | tuple[int, int]


def parse_image_size(size: ImageSizeLike) -> tuple[int, int]:
    try:
        return TypeAdapter(ImageSize).validate_python(size)
    except ValidationError:
        raise UserError(f"--image-size is {size!r}: expected N or HxW in pixels, up to {MAX_SIDE:,}.") from None


def comma_listed(names: str | Sequence[str]) -> list[str]:
    """The names in an option such as `--metrics f1,roc_auc`, or in a Python list."""
    return [name.strip() for name in (names.split(",") if isinstance(names, str) else names) if name.strip()]
