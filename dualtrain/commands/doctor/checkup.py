"""`dualtrain.doctor`, and the part of it that is quick enough to run before every training."""

import os
from functools import cache

from dualtrain.backends import presence
from dualtrain.commands.doctor.devices import check_cuda, check_import, check_xla
from dualtrain.commands.doctor.findings import Finding
from dualtrain.commands.doctor.host import check_host, check_variables
from dualtrain.commands.doctor.versions import check_versions, installed
from dualtrain.console import warn
from dualtrain.errors import UserError
from dualtrain.recipe.loading import Overrides, load_recipe
from dualtrain.recipe.schema import Hardware


def doctor(timeout: float = 90, *, full: bool = False, overrides: Overrides = ()) -> list[Finding]:
    """Check the installation and the machine. Each device gets `timeout` seconds to answer.

    `full` also trains on them, for up to 10 minutes. `overrides` are its `hardware` keys.
    """
    hardware = _hardware(overrides, full)
    findings = _installation(timeout)
    if full and any(finding.level == "error" for finding in findings):
        findings.append(Finding("training", "skipped", "Mend the errors above first."))
    elif full:
        from dualtrain.commands.doctor.selftest.runs import run_selftest  # It imports torch.

        findings += run_selftest(hardware, timeout)
    return findings


def _hardware(overrides: Overrides, full: bool) -> Hardware:
    blank = {"data": {"path": "none"}, "model": {"name": "none"}}
    recipe = load_recipe(blank, overrides)
    if recipe != load_recipe(blank, {"hardware": recipe.hardware.model_dump()} if full else {}):
        raise UserError("doctor takes only hardware keys, such as hardware.replicas=2, and only with --full.")
    return recipe.hardware


def _installation(timeout: float) -> list[Finding]:
    has_tpu, findings = presence.has_tpu(), _quick_checks()
    faults = {finding.check: finding.remedy for finding in findings if finding.level == "error"}
    findings.append(check_import(timeout, faults.get("torch") or faults.get("torchvision")))
    if findings[-1].level == "ok":
        if presence.has_gpu():
            findings += check_cuda(timeout)
        if installed("torch-xla") and not faults.keys() & {"torch-xla", "libtpu"}:
            findings.append(check_xla(timeout, has_tpu))
        if not has_tpu and not presence.has_gpu():
            findings.append(Finding("devices", "ok", "There is no GPU or TPU, so runs use the CPU."))
    return findings


@cache
def warn_of_faults() -> None:
    """Run the quick checks and print their faults. They only warn, since a patched build may still work."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        for finding in _quick_checks():
            if finding.level != "ok":
                warn(f"{finding.check}: {finding.text} Mend with: {finding.remedy}")


def _quick_checks() -> list[Finding]:
    has_tpu = presence.has_tpu()
    wants_xla = has_tpu or os.environ.get("PJRT_DEVICE") == "TPU"
    variables = check_variables(has_tpu) if wants_xla else []
    return [*check_versions(wants_xla, has_tpu), *check_host(presence.gpu_count()), *variables]
