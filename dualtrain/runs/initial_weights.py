"""`model.init_from`: another run's weights, or a file's, as the start."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dualtrain.console import say
from dualtrain.errors import UserError, quoted
from dualtrain.models.adapting import Fit, fit_tensors, other_settings, plain_state
from dualtrain.models.build import build_model
from dualtrain.models.heads import TASK_HEAD, head_names
from dualtrain.models.lora import merged
from dualtrain.runs.checkpoints import FORMAT, read_checkpoint
from dualtrain.runs.folder import RunFolder
from dualtrain.runs.foreign_weights import Section, read_torch_file, sections
from dualtrain.runs.trained_weights import check_buildable, trained_run, validated_weights
from dualtrain.runs.weights import read_weights_file
from dualtrain.transforms.preprocessor import scaling_of


@dataclass(frozen=True)
class _Origin:
    path: Path
    tensors: dict[str, Tensor]
    run: RunFolder | None
    """The run that they are of, if that is known."""


def load_initial_weights(
    model: Any, address: str, classes: list[str], averaged: bool = True, scaling_is_stated: bool = False
) -> None:
    """The backbone must match whole. The head is kept where it fits and, as far as is known, means the same.

    Unless the new run's `scaling_is_stated`, by its recipe or its data, it must be that of a run that it starts from.
    """
    origin = _read(address, averaged)
    source = _architecture(origin.run) if origin.run else None
    section, fit, rivals = _best_section(model, origin, source, averaged)
    _refuse_misfit(origin.path, fit)
    if origin.run and source is not None:
        _refuse_other_settings(model, source, origin.path, scaling_is_stated or bool(origin.run.card().encoding.scales))
    own, head, fitting = plain_state(model), head_names(model), fit.tensors
    if origin.run and origin.run.card().classes != classes:
        per_class = (f"{TASK_HEAD}.classifier", f"{TASK_HEAD}.cosines") if hasattr(model, TASK_HEAD) else ("",)
        fitting = {name: value for name, value in fitting.items() if name not in head or not name.startswith(per_class)}
    model.load_state_dict(model.state_dict() | fitting)
    new = [name for name in own if name not in fitting]
    unused = [*(name for name in fit.tensors if name not in fitting), *fit.unused, *section.beside]
    place = f" from {section.name}" + "".join(f", and not from {name}" for name in rivals) if section.name else ""
    say(
        f"Starting from {origin.path}{', with a new classifier' if head - fitting.keys() else ''}. "
        f"Loaded {len(fitting)} of the model's {len(own)} tensors{place}."
        + (f" Not loaded: {quoted(new)}." if new else "")
        + (f" Not used of the file: {quoted(unused)}." if unused else "")
    )


def _read(address: str, averaged: bool) -> _Origin:
    path = Path(address).expanduser()
    if not path.is_file():
        try:
            weights = trained_run(address)
            return _Origin(weights.path, weights.read(), weights.folder)
        except UserError as error:
            raise UserError(f"model.init_from names neither a weights file nor a trained run. {error}") from None
    if path.suffix != ".safetensors":
        return _Origin(path, merged(read_torch_file(path)), None)
    try:
        tensors, metadata = read_weights_file(path)
        if metadata.get("format") == FORMAT:
            tensors = validated_weights(read_checkpoint(path), averaged)
    except ValueError as error:
        raise UserError(f"model.init_from: {path} is damaged, or is not a safetensors file: {error}.") from None
    run_id = metadata.get("run")
    return _Origin(path, tensors, _run_around(path.absolute(), run_id) or _run_around(path.resolve(), run_id))


def _run_around(path: Path, run_id: str | None) -> RunFolder | None:
    """The run whose final weights or checkpoint the file is, if it still lies there."""
    for folder in map(RunFolder, path.parents[:2]):
        with suppress(UserError):
            is_its_own = path == folder.weights_file or path.parent == folder.checkpoints
            if is_its_own and folder.is_run() and run_id in (None, "", folder.run_id()):
                return folder
    return None


def _architecture(run: RunFolder) -> nn.Module | None:
    """The run's model without values. None if it can't be built here, as when its plugin is not loaded."""
    with suppress(UserError), torch.device("meta"):
        recipe, card = run.standalone_recipe().stage_recipes()[-1], run.card()
        check_buildable(run, recipe)
        return build_model(recipe.model, card.encoding, [recipe.train.image_size], views=card.views)
    return None


def _best_section(
    model: nn.Module, origin: _Origin, source: nn.Module | None, averaged: bool
) -> tuple[Section, Fit, list[str]]:
    """The copy of the model to start from, how it fits, and the names of the other copies that fit as well."""
    copies, others = sections(origin.tensors, plain_state(model))
    fits = [(each, fit_tensors(model, each.tensors, source)) for each in copies]
    if all(fit.faults for _, fit in fits):  # timm may know its names.
        fits += [(each, fit_tensors(model, each.tensors, source)) for each in others]
    if not fits:
        fits = [(Section("", origin.tensors, []), fit_tensors(model, origin.tensors, source))]
    fewest = min(fit.faults for _, fit in fits)
    fits = [(each, fit) for each, fit in fits if fit.faults == fewest]
    # timm's filter may find a model within a section that only holds it.
    fits = [(each, fit) for each, fit in fits if each in copies or not any(_holds(each, other) for other, _ in fits)]
    wanted = (max if averaged else min)(each.averaging for each, _ in fits)
    (section, fit), *alike = [(each, fit) for each, fit in fits if each.averaging == wanted]
    if not fewest and (differing := [each.name for each, other in alike if not _equal(fit.tensors, other.tensors)]):
        raise UserError(
            f"model.init_from: {origin.path} holds several models that fit, {quoted([section.name, *differing])}, and "
            "their names don't say which is meant. Save that one's state_dict() in a file of its own."
        )
    return section, fit, [each.name for each, _ in fits if each is not section]


def _holds(outer: Section, inner: Section) -> bool:
    return outer is not inner and (not outer.name or inner.name.startswith(f"{outer.name}."))


def _equal(tensors: dict[str, Tensor], others: dict[str, Tensor]) -> bool:
    return all(torch.equal(each.double(), others[name].double()) for name, each in tensors.items() if name in others)


def _refuse_misfit(path: Path, fit: Fit) -> None:
    faults = []
    if fit.missing:
        faults += [f"lacks {len(fit.missing)} of the model's tensors, or has other shapes: {quoted(fit.missing)}"]
    if fit.surplus:
        faults += [f"has {len(fit.surplus)} in its backbone for which the model has no place: {quoted(fit.surplus)}"]
    if faults:
        hint = " LayerScale needs model.args.init_values." if any(".ls1." in name for name in fit.surplus) else ""
        raise UserError(
            f"model.init_from: {path} {'. It '.join(faults)}. The backbone would compute something else. Set "
            f"model.name and model.args as they were for it.{hint}"
        )


def _refuse_other_settings(model: nn.Module, source: nn.Module, path: Path, scaling_may_differ: bool) -> None:
    if found := other_settings(model, source):
        raise UserError(
            f"model.init_from: the tensors of {path} fit, but this backbone would compute something else with them: "
            f"{'; '.join(found[:3])}. Set model.name and model.args as they were for it. If the change is meant, start "
            "from a copy of that file outside its run."
        )
    now, before = (getattr(each, "pretrained_cfg", {}) for each in (model, source))
    if not scaling_may_differ and scaling_of(now) != scaling_of(before):
        mean, std = (list(before.get(key, [0.5])) for key in ("mean", "std"))
        raise UserError(
            f"model.init_from: {path} was trained on images scaled by the mean {mean} and the std {std}, and this "
            "model scales them otherwise. Set model.mean and model.std: to those, or to others if the change is meant."
        )
