"""What a check says."""

import shlex
import sys
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    check: str
    level: Literal["ok", "warning", "error"]
    text: str
    remedy: str | None = None
    """A command, or what to add to one."""

    def __str__(self) -> str:
        return f"{self.level:<8}{self.check}: {self.text}" + (
            f"\n        Mend with: {self.remedy}" if self.remedy else ""
        )


def pip_install(*requirements: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", "install", *requirements])
