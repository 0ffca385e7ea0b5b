"""A plan: how this hardware does what the recipe asks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StagePlan:
    micro_batch: int
    accumulation: int
    state_bytes: int

    def describe(self) -> str:
        return f"micro-batch {self.micro_batch} x {self.accumulation}"
