"""Whether the installed packages belong together, from their metadata alone."""

from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from dualtrain.backends.presence import ONLY_TORCH_TPU
from dualtrain.commands.doctor.findings import Finding, pip_install

_OLDEST_TORCH, _XLA_RELEASES = (2, 8), ((2, 8), (2, 9))


def installed(name: str) -> Version | None:
    try:
        return Version(metadata.version(name))
    except metadata.PackageNotFoundError:
        return None


def torch_pins(release: tuple[int, ...]) -> list[str]:
    """torchvision's minor number runs 15 ahead of torch's."""
    return [f"torch=={release[0]}.{release[1]}.*", f"torchvision==0.{release[1] + 15}.*"]


def check_versions(wants_xla: bool, has_tpu: bool) -> Iterator[Finding]:
    torch, vision = installed("torch"), installed("torchvision")
    if torch is None or torch.release[:2] < _OLDEST_TORCH:
        text = "It is not installed." if torch is None else f"{torch} is older than 2.8."
        yield Finding("torch", "error", text, pip_install("--upgrade", "torch", "torchvision"))
        return
    if vision is None or vision.minor != torch.minor + 15:
        text = "It is not installed." if vision is None else f"{vision} was built for another torch than {torch}."
        yield Finding("torchvision", "error", text, pip_install(*torch_pins(torch.release)))
    elif torch.local and vision.local and torch.local != vision.local and not torch.is_prerelease:
        remedy = pip_install("--force-reinstall", *torch_pins(torch.release))
        yield Finding("torchvision", "error", f"{vision} and torch {torch} are builds for different devices.", remedy)
    else:
        yield Finding("torchvision", "ok", f"{vision} suits torch {torch}.")
    yield from _check_xla(torch, wants_xla, has_tpu)


def _check_xla(torch: Version, wanted: bool, has_tpu: bool) -> Iterator[Finding]:
    xla = installed("torch-xla")
    if xla is None and not wanted:
        return
    options = [each.release[:2] for each in (xla, torch) if each and each.release[:2] in _XLA_RELEASES]
    release = (*options, _XLA_RELEASES[-1])[0]
    package = f"torch-xla{'[tpu]' * has_tpu}=={release[0]}.{release[1]}.*"
    if xla is None or xla.release[:2] != torch.release[:2]:
        text = "It is not installed." if xla is None else f"{xla} needs torch {xla.major}.{xla.minor}, not {torch}."
        if xla is None and installed("torch-tpu"):
            text += f" {ONLY_TORCH_TPU}"
        yield Finding("torch-xla", "error", text, pip_install(*torch_pins(release), package))
        return
    yield Finding("torch-xla", "ok", f"{xla} suits torch {torch}.")
    pins = [pin for pin in map(Requirement, metadata.requires("torch-xla") or []) if pin.name == "libtpu"]
    libtpu = installed("libtpu")
    if pins and (has_tpu or libtpu):
        wanted_pin = f"libtpu{pins[0].specifier}"
        # A fourth number marks a repair of the same release, as in Colab's 0.0.21.1.
        forms = [libtpu, Version(".".join(map(str, libtpu.release[:3])))] if libtpu else []
        if any(pins[0].specifier.contains(form, prereleases=True) for form in forms):
            yield Finding("libtpu", "ok", f"{libtpu} suits torch-xla {xla}.")
        else:
            text = f"torch-xla {xla} was built with {wanted_pin}, and {libtpu or 'none'} is installed."
            yield Finding("libtpu", "warning" if libtpu else "error", text, pip_install(wanted_pin))
