"""From a YAML file and KEY=VALUE overrides to a checked recipe, and back."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from dualtrain.dataframes import is_frame
from dualtrain.errors import UserError, shortened
from dualtrain.migrations import migrate_recipe_file
from dualtrain.recipe.dataframe_tables import saved_frame
from dualtrain.recipe.other_names import meant_key
from dualtrain.recipe.schema import Hardware, Recipe

RecipeLike = str | Path | Recipe | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]
MAX_RECIPE_BYTES, MAX_RECIPE_VALUES = 1_000_000, 500_000

_DOTTED_KEYS = ("train.lr_scale.",)
"""Sections whose own keys may hold dots."""

Checked = TypeVar("Checked", bound=BaseModel)


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to type. YAML's own guesses spoil `1e-4`, `007` and `no`."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        _check_size(node)
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep=True)  # Which refuses an alias inside its own anchor.
        except (ValueError, KeyError, AttributeError):
            raise yaml.MarkedYAMLError(
                problem="the value does not suit its tag", problem_mark=node.start_mark
            ) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _check_size(content: Any) -> None:
    """A few hundred bytes of aliases can stand for billions of values, so they are counted before any is copied."""
    sizes: dict[int, int] = {}

    def size(part: Any) -> int:
        if id(part) not in sizes:
            sizes[id(part)] = 1
            inside = part.value if isinstance(part, yaml.Node) else part
            if isinstance(inside, str):
                sizes[id(part)] += len(inside) // 20
            elif isinstance(inside, Mapping | list | tuple):
                sizes[id(part)] += sum(map(size, inside.values() if isinstance(inside, Mapping) else inside))
        return sizes[id(part)]

    if size(content) > MAX_RECIPE_VALUES:
        raise UserError(f"A recipe may hold {MAX_RECIPE_VALUES:,} values, with its aliases written out. This has more.")


def load_recipe(recipe: RecipeLike, overrides: Overrides = ()) -> Recipe:
    """Read a recipe and apply overrides, given as `["train.lr=1e-3"]` or `{"train.lr": 1e-3}`."""
    where = "The recipe"
    if isinstance(recipe, Recipe):
        content = recipe.model_dump(mode="json", exclude_unset=True)  # What it leaves out is still to be chosen.
    elif isinstance(recipe, Mapping):
        content = dict(recipe)
        _check_size(content)
    elif not isinstance(recipe, str | PathLike):
        raise UserError(f"A recipe is a YAML file's path, a dictionary or a Recipe, not a {type(recipe).__name__}.")
    else:
        content, where = _read(Path(recipe).expanduser()), str(recipe)
    content = {section: _plain(keys) for section, keys in content.items() if keys is not None}
    if isinstance(overrides, str):
        overrides = [overrides]
    assignments = list(overrides.items() if isinstance(overrides, Mapping) else map(parse_override, overrides))
    _check_size(assignments)
    if any(key.split(".")[0] == "stages" and value for key, value in assignments):
        with suppress(KeyError, TypeError):
            del content["train"]["epochs"]  # It was the sum of other stages.
    for key, value in assignments:
        _assign(content, key, _plain(value))
    _save_frame(content)
    _assume_epochs(content)
    return check(Recipe, content, f"{where} with its overrides" if overrides else where)


def is_recipe(source: RecipeLike) -> bool:
    """Whether the source is a recipe, for a command that also takes a folder."""
    return isinstance(source, Recipe | Mapping) or str(source).lower().endswith((".yaml", ".yml"))


def check(schema: type[Checked], content: Mapping[str, Any], where: str) -> Checked:
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        problems = dict.fromkeys(_explain(schema, problem) for problem in error.errors())
        raise UserError(f"{where}: " + " ".join(problems)) from None


def dump_recipe(recipe: Recipe) -> str:
    return yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def as_yaml(value: object) -> str:
    """One key's value on one line. Text is quoted, so that no cell can be taken for anything else."""
    if isinstance(value, dict):
        keys = (key if key.isidentifier() and key.casefold() != "null" else as_yaml(key) for key in value)
        return "{" + ", ".join(f"{key}: {as_yaml(each)}" for key, each in zip(keys, value.values(), strict=True)) + "}"
    return json.dumps(value, ensure_ascii=False)


def section_of(field: FieldInfo) -> type[BaseModel] | None:
    """The keys below a key, if it has any."""
    members = get_args(field.annotation)
    for kind in (field.annotation, *members, *(item for member in members for item in get_args(member))):
        if isinstance(kind, type) and not get_args(kind) and issubclass(kind, BaseModel):
            return kind
    return None


def _plain(value: Any) -> Any:
    """A copy whose sections may be changed, with paths as text."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _save_frame(content: dict[str, Any]) -> None:
    data, hardware = content.get("data"), content.get("hardware") or {}
    if isinstance(data, dict) and is_frame(data.get("table")):
        data["table"] = saved_frame(data["table"], check(Hardware, hardware, "hardware").cache_dir)


def _assume_epochs(content: dict[str, Any]) -> None:
    """The stages' sum. The schema names whatever is wrong with them."""
    if content.get("stages") is None:
        content.pop("stages", None)
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        if (epochs := sum(int(stage["epochs"]) for stage in content["stages"])) > 0:
            content.setdefault("train", {}).setdefault("epochs", epochs)


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_RECIPE_BYTES:
            raise UserError(f"{path} is over {MAX_RECIPE_BYTES:,} bytes, too large for a recipe.")
        content = yaml.load(path.read_text(encoding="utf-8-sig"), _TextLoader)
    except OSError as error:
        raise UserError(f"Can't read the recipe {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: {error.problem}. Mend the YAML there.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not YAML in UTF-8: {error}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply for a recipe.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a recipe: it needs at least the sections data and model.")
    return migrate_recipe_file(content)


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"The override {override!r} is not KEY=VALUE, such as train.lr=1e-3.")
    if text.strip() in ("", "null"):
        return key.strip(), None
    if not text.lstrip().startswith(("[", "{", "'", '"')):
        return key.strip(), text  # Not through YAML, which would cut a path at " #" or split it at ": ".
    try:
        return key.strip(), yaml.load(text, _TextLoader)
    except (yaml.YAMLError, RecursionError):
        raise UserError(f"The value in {override!r} is not valid YAML: check its brackets.") from None


def _assign(content: Any, key: str, value: Any) -> None:
    """A number in the key is a position in a list, as in stages.0.epochs."""
    parts = key.split(".", 2 if key.startswith(_DOTTED_KEYS) else -1)
    for depth, part in enumerate(parts):
        if isinstance(content, list) and not (part.isdecimal() and len(part) < 10 and int(part) < len(content)):
            raise UserError(f"Can't override {key}: {parts[depth - 1]} is a list of {len(content)}, counted from 0.")
        if not isinstance(content, dict | list):
            raise UserError(f"Can't override {key}: {parts[depth - 1]} is a value, not a section.")
        place: Any = int(part) if isinstance(content, list) else part
        if depth == len(parts) - 1:
            content[place] = value
        elif isinstance(content, dict) and content.get(place) is None:
            content[place] = {}
        elif isinstance(content[place], str) and parts[depth + 1] == "args":
            content[place] = {"name": content[place]}
        content = content[place]


def _keys(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in schema.model_fields.items():
        yield prefix + name
        if section := section_of(field):
            yield from _keys(section, f"{prefix}{name}.")


def _explain(schema: type[BaseModel], problem: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in problem["loc"] if not str(part).startswith("literal["))
    if problem["type"] == "extra_forbidden":
        known = list(_keys(schema))
        if key in known and "." in key:
            section, rest = key.split(".", 1)
            return f"{key} is written like an override, but a file nests its keys: put {rest} under `{section}:`."
        meant = meant_key(key, known)
        return f"unknown key {shortened(key)}." + (f" Did you mean {meant}?" if meant else "")
    if problem["type"] == "missing":
        return f"{key} is missing."
    if problem["input"] is None:
        return f"{key} is empty: give it a value, or remove it."
    if problem["type"] == "model_type":
        return f"{key} is {_shown(problem['input'])}: expected a section of keys."
    message = problem["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    if isinstance(problem["input"], dict):
        return f"{message}." if not key or message.startswith(f"{key}.") else f"{key}: {message}."
    return f"{key} is {_shown(problem['input'])}: {message}."


def _shown(value: Any) -> str:
    """Python refuses to print a number of thousands of digits."""
    return "too large" if isinstance(value, int) and abs(value) > 10**100 else shortened(repr(value), 100)
