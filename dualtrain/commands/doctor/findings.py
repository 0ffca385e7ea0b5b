"""What a check says."""

import shlex
import sys
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """The result of one of `doctor`'s checks, with the remedy if it failed."""

    check: str
    level: Literal["ok", "warning", "error", "skipped"]
    text: str
    remedy: str | None = None
    """A command, or what to add to one."""

    def __str__(self) -> str:
        return f"{self.level:<8}{self.check}: {self.text}" + (
            f"\n        Mend with: {self.remedy}" if self.remedy else ""
        )


def as_table(findings: list[Finding]) -> str:
    """The findings as a Markdown table, which also reads well as plain text."""
    rows = [("Check", "Result", "Details"), ("---", "---", "---")]
    rows += [
        (each.check, each.level, each.text + (f" Mend with: {each.remedy}" if each.remedy else "")) for each in findings
    ]
    width = max(len(check) for check, _, _ in rows)
    cells = [
        (check.ljust(width), level.ljust(7), " ".join(text.replace("|", "\\|").split())) for check, level, text in rows
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def pip_install(*requirements: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *requirements])
