"""Constrained decoding: what may come next under choices, a JSON schema or a thinking budget."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch

from ..handler import Job, Setting, feature, require

Mask = np.ndarray  # of bytes, with a bit for each token that is allowed, as llguidance packs them


class Constraint(Protocol):
    """What may follow the tokens so far. It never changes, so sequences with the same tokens can share it."""

    def allowed(self) -> int | Mask | None:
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
        allowed = allowed_by([self.previous[tokens] for tokens in sequences])
        return restricted(scores, allowed, self.keeps_scores)

    def _after(self, tokens: tuple[int, ...]) -> Constraint | None:
        constraint: Constraint | None = self.first
        if tokens[:-1] in self.previous:
            constraint = self.previous[tokens[:-1]]
            tokens = tokens[-1:]
        for token in tokens:
            if constraint:
                constraint = constraint.after(token)
        return constraint


def allowed_by(constraints: Sequence[Constraint | None]) -> list[int | Mask | None]:
    """What each one allows. The masks of JSON schemas are computed in one call."""
    if feature("json_schema"):
        feature("json_schema").compute_masks(constraints)
    return [constraint.allowed() if constraint else None for constraint in constraints]


def restricted(scores: torch.Tensor, allowed: Sequence[int | Mask | None], keeps_scores: bool) -> torch.Tensor:
    """If other bans leave none of a sequence's allowed tokens, the first of them is forced."""
    rows = [row for row, own in enumerate(allowed) if own is not None]
    if not rows:
        return scores
    size = scores.shape[1]
    masks = [mask_of([own], size) if isinstance(own, int) else own for own in allowed if own is not None]
    banned = ruled_out(torch.from_numpy(stacked(masks, size)).to(scores.device), size)
    kept = scores[rows].masked_fill_(banned, -torch.inf)

    is_forced = [isinstance(allowed[row], int) and not keeps_scores for row in rows]
    scores_zero = torch.tensor(is_forced, device=scores.device) | kept.amax(1).isneginf()
    first = banned.byte().argmin(1, keepdim=True)
    kept.scatter_(1, first, kept.gather(1, first).masked_fill_(scores_zero[:, None], 0))
    scores = scores.clone()
    scores[rows] = kept
    return scores


def mask_of(tokens: Any, size: int) -> Mask:
    allowed = np.zeros(size, bool)
    allowed[tokens] = True
    return np.packbits(allowed, bitorder="little")


def allows(mask: Mask, token: int) -> bool:
    return token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1)


def stacked(masks: Sequence[Mask], size: int) -> np.ndarray:
    """[masks, bytes], in whole words of 32 bits. A model may have more or fewer logits than there are tokens."""
    table = np.zeros((len(masks), (size + 31) // 32 * 4), np.uint8)
    for row, mask in zip(table, masks, strict=True):
        row[: len(mask)] = mask[: len(row)]
    return table


def ruled_out(masks: torch.Tensor, size: int) -> torch.Tensor:
    """[masks, bytes] -> [masks, size]: whether each token's bit is off."""
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=masks.device)
    return (masks[:, :, None] & bits).flatten(1)[:, :size] == 0
