"""Choosing one of several sampled answers, by self-consistency ("vote") or minimum Bayes risk ("consensus").

An answer is None if its reasoning was cut off.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ..handler import EndpointHandler, Job, Setting, feature, read_output
from .words import WORD, folded, normalised


class Selection(NamedTuple):
    number: int  # of the candidate, from 0
    share: float  # of the votes, or its mean ROUGE-1 F1 to all


def best_candidate(handler: EndpointHandler, job: Job) -> list[int]:
    count = job.setting["candidates"]
    seeds = [None] * count if job.seed is None else candidate_seeds(job.seed, count)
    candidates = handler.generate([job._replace(setting=without_candidates(job.setting), seed=seed) for seed in seeds])
    outputs = [read_output(handler.tokenizer, handler.config, job, tokens) for tokens in candidates]
    answers = [None if output.think_cut_off else output.answer for output in outputs]
    return candidates[select(job.setting.get("select", "consensus"), answers).number]


def without_candidates(setting: Setting) -> Setting:
    return {name: value for name, value in setting.items() if name not in ("candidates", "select")}


def add_to_kwargs(kwargs: Setting, tokenizer: Any, job: Job) -> None:
    kwargs.pop("candidates", None)
    kwargs.pop("select", None)


def select(rule: str, answers: Sequence[str | None]) -> Selection:
    if rule == "consensus":
        return by_consensus(answers)
    return by_vote(answers, feature("numbers").number_in if rule == "vote_number" else normalised)


def candidate_seeds(seed: int, count: int) -> list[int]:
    return [(seed + number) % 2**64 for number in range(count)]


def by_consensus(answers: Sequence[str | None]) -> Selection:
    """The answer with the highest summed ROUGE-1 F1 to all of them, itself included."""
    counts = [Counter(WORD.findall(folded(answer or ""))) for answer in answers]

    def f1(ours: Counter[str], theirs: Counter[str]) -> float:
        return 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)

    return best_supported([sum(f1(ours, theirs) for theirs in counts) for ours in counts], answers)


def by_vote(answers: Sequence[str | None], read: Callable[[str], Hashable]) -> Selection:
    """The commonest answer, as `read` has it. One that is blank, or reads as None, has no vote."""
    ballots = [None if answer is None else read(answer) for answer in answers]
    votes = Counter(ballot for ballot in ballots if ballot not in (None, ()))
    return best_supported([votes[ballot] for ballot in ballots], answers)


def best_supported(support: Sequence[float], answers: Sequence[str | None]) -> Selection:
    """The first that has any text wins a tie, however its sum was rounded."""
    has_text = [bool(answer and answer.strip()) for answer in answers]
    number = max(range(len(support)), key=lambda number: (round(support[number], 9), has_text[number]))
    return Selection(number, support[number] / len(support))
