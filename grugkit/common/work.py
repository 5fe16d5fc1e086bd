"""Counters of how a sweep's generations were made."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

ASKED_FOR = "engine='generate'"  # the one reason that needs no telling


class Fallback(NamedTuple):
    """Why a job leaves the decode tree for plain `generate`."""

    reason: str
    alone: bool = False  # one example at a time, since a batch could give other text


@dataclass
class Work:
    tree: int = 0
    generate: int = 0
    positions: int = 0  # tokens that the model computed on the tree
    retries: int = 0  # batches that ran out of memory, or requests that were sent again
    reasons: Counter[str] = field(default_factory=Counter)  # why jobs left the tree
    trials: set[str] = field(default_factory=set)  # the ways to run the model that failed their trial, and why

    def add(self, other: "Work") -> None:
        for name, value in vars(other).items():
            if name != "trials":
                setattr(self, name, getattr(self, name) + value)
        self.trials |= other.trials

    def to_dict(self) -> dict[str, Any]:
        work = {**vars(self), "reasons": dict(self.reasons), "trials": sorted(self.trials)}
        if not self.trials:
            del work["trials"]
        return work
