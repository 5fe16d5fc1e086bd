"""Constrained decoding: what may come next under choices, a JSON schema or a thinking budget."""

import dataclasses
from typing import Any, Protocol

import torch

from ..handler import Job, Setting, feature, require


class Constraint(Protocol):
    """What may follow the tokens so far. It never changes, so sequences with the same tokens can share it."""

    def allowed(self) -> int | torch.Tensor | None:
        """The one token that must come next, or a mask over the tokens that may, or None if any may."""

    def after(self, token: int) -> "Constraint | None":
        """The constraint after one more token, or None if the rest is free."""


def add_to_kwargs(kwargs: Setting, tokenizer: Any, job: Job) -> None:
    for name in ("choices", "json_schema", "thinking_budget", "calibrate"):
        kwargs.pop(name, None)
    if job.setting.get("calibrate"):  # which must not be ignored
        module("calibration")
    constraint = first_constraint(tokenizer, job)
    ranks_choices = bool(job.setting.get("choices")) and job.setting["num_beams"] > 1
    if constraint:
        kwargs["logits_processor"].append(Constrained(constraint, job.start, keeps_scores=ranks_choices))
    if ranks_choices:
        kwargs |= module("choices").beam_search(tokenizer, job)


def first_constraint(tokenizer: Any, job: Job) -> Constraint | None:
    """The constraint on the job's first new token."""
    setting = job.setting
    eos = setting["eos_token_id"]
    ends = (eos,) if isinstance(eos, int) else tuple(eos or ())
    constraint = None
    if setting.get("choices"):
        require(setting.get("json_schema") is None, "choices and json_schema both bind the answer; leave one out")
        constraint = module("choices").constraint_for(tokenizer, job, ends)
    elif setting.get("json_schema") is not None:
        constraint = module("json_schema").constraint_for(tokenizer, job, ends)
    if job.reasoning and (constraint or setting.get("thinking_budget") is not None):
        constraint = module("thinking_budget").constraint_for(tokenizer, job, constraint)
    if constraint and job.start == 1 and setting.get("forced_bos_token_id") is not None:
        return FromSecondToken(constraint)
    return constraint


def module(name: str) -> Any:
    require(feature(name), f"handler_config.json needs handler_features/{name}.py; export again")
    return feature(name)


@dataclasses.dataclass(frozen=True)
class FromSecondToken:
    """For a model such as BART, whose first token is forced and is no part of its text."""

    constraint: Constraint

    def allowed(self) -> None:
        return None

    def after(self, token: int) -> Constraint:
        return self.constraint


class Constrained:
    """A logits processor that holds each sequence to a constraint, from position `start` on."""

    def __init__(self, first: Constraint, start: int, keeps_scores: bool) -> None:
        self.first = first
        self.start = start
        self.keeps_scores = keeps_scores  # of forced tokens, which otherwise score 0
        self.previous: dict[tuple[int, ...], Constraint | None] = {}  # by the new tokens of the step before

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        sequences = [tuple(tokens) for tokens in input_ids[:, self.start :].tolist()]
        self.previous = {tokens: self._after(tokens) for tokens in set(sequences)}
        scores = scores.clone()
        for row, tokens in zip(scores, sequences, strict=True):
            constraint = self.previous[tokens]
            if constraint:
                restrict(row, constraint.allowed(), self.keeps_scores)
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


def restrict(scores: torch.Tensor, allowed: Any, keeps_score: bool) -> None:
    """Change one sequence's scores in place. If other bans leave none of the allowed tokens, the first is forced."""
    if isinstance(allowed, torch.Tensor):
        mask = resized(allowed, len(scores))
        scores.masked_fill_(~mask.to(scores.device), -torch.inf)
        if scores.isneginf().all():
            scores[int(mask.nonzero()[0])] = 0
    elif allowed is not None:
        score = scores[allowed].nan_to_num(neginf=0) if keeps_score else 0
        scores.fill_(-torch.inf)
        scores[allowed] = score


def resized(mask: torch.Tensor, size: int) -> torch.Tensor:
    """A model may have more or fewer logits than its tokenizer has tokens."""
    return torch.nn.functional.pad(mask, (0, size - len(mask)))
