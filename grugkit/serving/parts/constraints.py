"""Constraints on the next token, such as a thinking budget or a JSON schema, and their logits processor."""

import dataclasses
from pathlib import Path
from typing import Any, Protocol

import torch
import transformers

from ..core import EndpointHandler, Job, Prompt, Setting


class Constraint(Protocol):
    """What may follow the tokens so far. It never changes, so sequences with the same tokens can share it."""

    def allowed(self) -> int | torch.Tensor | None:
        """The one token that must come next, or a mask over the tokens that may, or None if any may."""

    def after(self, token: int) -> "Constraint | None":
        """The constraint after one more token, or None if the rest is free."""


class Constraining(EndpointHandler):
    """What the parts with a constraint have in common."""

    def load(self, folder: Path) -> None:
        """A constraint that cannot be applied is refused at the start, and not at each request."""
        super().load(folder)
        self.constraint(self.job(Prompt("", ()), self.setting({})))

    def constraint(self, job: Job) -> Constraint | None:
        """What the reply's text must keep to."""
        return None

    def first_constraint(self, job: Job) -> Constraint | None:
        constraint = self.constraint(job)
        if constraint and self.start(job.prompt) == 1 and job.keywords.get("forced_bos_token_id") is not None:
            return FromSecondToken(constraint)
        return constraint

    def arguments(self, job: Job) -> Setting:
        arguments = super().arguments(job)
        arguments.pop("reasoning", None)
        arguments.pop("json_schema", None)
        arguments.pop("choices", None)
        constraint = self.first_constraint(job)
        if constraint:
            arguments["logits_processor"].append(Constrained(constraint, self.start(job.prompt)))
        return arguments


@dataclasses.dataclass(frozen=True)
class FromSecondToken:
    """For a model such as BART, whose first token is forced and is no part of its text."""

    constraint: Constraint

    def allowed(self) -> None:
        return None

    def after(self, token: int) -> Constraint:
        return self.constraint


class Constrained(transformers.LogitsProcessor):
    """Holds each sequence of a `generate` call to a constraint, from position `start` on."""

    def __init__(self, first: Constraint, start: int) -> None:
        self.first = first
        self.start = start
        self.previous: dict[tuple[int, ...], Constraint | None] = {}  # by the new tokens of the step before

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        sequences = [tuple(tokens) for tokens in input_ids[:, self.start :].tolist()]
        self.previous = {tokens: self._after(tokens) for tokens in set(sequences)}
        scores = scores.clone()
        for row, tokens in zip(scores, sequences, strict=True):
            constraint = self.previous[tokens]
            if constraint:
                restrict(row, constraint.allowed())
        return scores

    def _after(self, tokens: tuple[int, ...]) -> Constraint | None:
        constraint: Constraint | None = self.first
        if tokens[:-1] in self.previous:
            constraint = self.previous[tokens[:-1]]
            tokens = tokens[-1:]
        for token in tokens:
            if constraint:
                constraint = constraint.after(token)
        return constraint


def restrict(scores: torch.Tensor, allowed: Any) -> None:
    """Change one sequence's scores in place. If other bans leave none of the allowed tokens, the first is forced."""
    if isinstance(allowed, torch.Tensor):
        mask = resized(allowed, len(scores))
        scores.masked_fill_(~mask.to(scores.device), -torch.inf)
        if scores.isneginf().all():
            scores[int(mask.nonzero()[0])] = 0
    elif allowed is not None:
        scores.fill_(-torch.inf)
        scores[allowed] = 0


def resized(mask: torch.Tensor, size: int) -> torch.Tensor:
    """A model may have more or fewer logits than its tokenizer has tokens."""
    return torch.nn.functional.pad(mask, (0, size - len(mask)))
