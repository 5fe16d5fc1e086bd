"""Choosing one of several sampled answers, without a reference. An answer is None if its reasoning was cut off."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from .numbers import number_in
from .words import WORD, folded, normalised


class Selection(NamedTuple):
    number: int  # of the candidate, from 0
    share: float  # of the votes, or its mean ROUGE-1 F1 to all


def candidate_seeds(seed: int, count: int) -> list[int]:
    return [(seed + number) % 2**64 for number in range(count)]


def by_consensus(answers: Sequence[str | None]) -> Selection:
    """The answer with the highest summed ROUGE-1 F1 to all of them, itself included."""
    counts = [Counter(WORD.findall(folded(answer or ""))) for answer in answers]

    def f1(ours: Counter[str], theirs: Counter[str]) -> float:
        return 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1)

    return best_supported([sum(f1(ours, theirs) for theirs in counts) for ours in counts])


def by_vote(answers: Sequence[str | None], read: Callable[[str], Hashable] = normalised) -> Selection:
    """The commonest answer, as `read` has it. One that reads as None has no vote."""
    ballots = [None if answer is None else read(answer) for answer in answers]
    votes = Counter(ballot for ballot in ballots if ballot is not None)
    return best_supported([votes[ballot] for ballot in ballots])


def by_number_vote(answers: Sequence[str | None]) -> Selection:
    return by_vote(answers, number_in)


def best_supported(support: Sequence[float]) -> Selection:
    """The first wins a tie, however its sum was rounded."""
    number = max(range(len(support)), key=lambda number: round(support[number], 9))
    return Selection(number, support[number] / len(support))


SELECTORS: dict[str, Callable[..., Selection]] = {
    "consensus": by_consensus,
    "vote": by_vote,
    "vote_number": by_number_vote,
}
