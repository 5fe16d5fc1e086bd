"""One `generate` call each, as a walk over a tree. Searches of one kind take their step together, as arrays.

A search stands on its tips: one row, or one for each beam. Each step it is offered the best next tokens of every tip,
and either finishes or names the token that each tip goes on with.
"""

from collections.abc import Iterator

import numpy as np

from .rules import Rules
from .tree import Forest

Finished = tuple[int, tuple[int, ...]]  # a job and its new tokens
RULED_OUT = np.float32(-1e9)  # the score that transformers gives a beam that must not win


class Paths:
    """Greedy decoding and sampling: take the token on offer."""

    def __init__(self, rules: Rules, beams: int) -> None:
        self.rules, self.beams = rules, beams
        self.jobs = np.zeros(0, int)
        self.tips = np.zeros((0, beams), int)  # [searches, beams]
        self.tokens = self.tips  # what each tip goes on with

    def add(self, jobs: np.ndarray, roots: np.ndarray) -> None:
        self.jobs = np.append(self.jobs, jobs)
        self.tokens = self.tips = np.vstack([self.tips, roots[:, None].repeat(self.beams, axis=1)])

    def keep(self, which: np.ndarray) -> None:
        self.jobs, self.tips, self.tokens = self.jobs[which], self.tips[which], self.tokens[which]

    def advance(self, forest: Forest, tokens: np.ndarray, scores: np.ndarray) -> Iterator[Finished]:
        """`tokens` and `scores` are [tips, offers], best first. Of equals, `generate` takes the lowest id."""
        self.tokens = np.where(scores == scores[:, :1], tokens, tokens[:, :1]).min(axis=1, keepdims=True)
        ended = self.rules.ends(forest, self.jobs, self.tips, self.tokens)[:, 0]
        for index in np.flatnonzero(ended):
            yield int(self.jobs[index]), forest.tokens(self.tips[index, 0], self.tokens[index, 0])
        self.keep(~ended)


class Beams(Paths):
    """The beam search of transformers, decision for decision."""

    def __init__(self, rules: Rules, beams: int, wants: int) -> None:
        super().__init__(rules, beams)
        self.wants = wants
        self.scores = np.zeros((0, beams), np.float32)  # of the running beams
        self.closed = self.scores  # of the best finished ones, best first
        self.winners: dict[int, tuple[int, ...]] = {}

    def add(self, jobs: np.ndarray, roots: np.ndarray) -> None:
        super().add(jobs, roots)
        scores = np.full((len(jobs), self.beams), RULED_OUT)
        self.closed = np.vstack([self.closed, scores])
        scores[:, 0] = 0  # only one counts, or all beams would take the same first token
        self.scores = np.vstack([self.scores, scores])

    def keep(self, which: np.ndarray) -> None:
        for job in self.jobs[~which].tolist():
            self.winners.pop(job, None)
        super().keep(which)
        self.scores, self.closed = self.scores[which], self.closed[which]

    def advance(self, forest: Forest, tokens: np.ndarray, scores: np.ndarray) -> Iterator[Finished]:
        each, offers = np.arange(len(self.jobs))[:, None], min(self.wants, tokens.shape[1])
        totals = (self.scores.reshape(-1, 1) + scores[:, :offers]).reshape(len(each), -1)
        best = _best(totals, self.wants)  # [searches, candidates]
        totals, tips = totals[each, best], self.tips[each, best // offers]
        tokens = tokens[:, :offers].reshape(len(each), -1)[each, best]
        ended, length = self.rules.ends(forest, self.jobs, tips, tokens), forest.depth_of(tips[:, 0]) + 1

        closing = np.where(ended, totals / self._norm(length)[:, None], RULED_OUT)[:, : self.beams]
        for index in np.flatnonzero(closing.max(axis=1) > self.closed[:, 0]):
            pick = closing[index].argmax()
            self.winners[int(self.jobs[index])] = forest.tokens(tips[index, pick], tokens[index, pick])
        self.closed = -np.sort(-np.hstack([self.closed, closing]), axis=1)[:, : self.beams]

        totals = totals + ended * RULED_OUT
        running = _best(totals, self.beams)
        self.tips, self.tokens, self.scores = tips[each, running], tokens[each, running], totals[each, running]
        done = ended.all(axis=1) | self._is_settled(length)
        for index in np.flatnonzero(done):
            job = int(self.jobs[index])
            yield job, self.winners.get(job) or forest.tokens(tips[index, 0], tokens[index, 0])
        self.keep(~done)

    def _norm(self, length: np.ndarray) -> np.ndarray:
        return (length ** self.rules.length_penalty[self.jobs]).astype(np.float32)

    def _is_settled(self, length: np.ndarray) -> np.ndarray:
        """Whether going on is not expected to better the finished beams."""
        rules, jobs, worst = self.rules, self.jobs, self.closed[:, -1]
        hoped = np.where(rules.never_early[jobs] & (rules.length_penalty[jobs] > 0), rules.most[jobs], length)
        return (rules.stops_early[jobs] & (worst > RULED_OUT)) | (self.scores[:, 0] / self._norm(hoped) <= worst)


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-scores, axis=1, kind="stable")[:, :count]


class Searches:
    """All running searches. Their tips, one after another, are the order in which offers come."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        kinds = set(zip(rules.beams.tolist(), rules.wants.tolist(), strict=True))
        self.kinds = {(b, wants): Paths(rules, b) if b == 1 else Beams(rules, b, wants) for b, wants in sorted(kinds)}

    def add(self, jobs: np.ndarray, roots: np.ndarray) -> None:
        for (beams, wants), kind in self.kinds.items():
            ours = (self.rules.beams[jobs] == beams) & (self.rules.wants[jobs] == wants)
            kind.add(jobs[ours], roots[ours])

    def drop(self, jobs: np.ndarray) -> None:
        for kind in self.kinds.values():
            kind.keep(~np.isin(kind.jobs, jobs))

    def tips(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each tip's job, its row, and the token that it goes on with."""
        parts = [(k.jobs.repeat(k.beams), k.tips.ravel(), k.tokens.ravel()) for k in self.kinds.values()]
        jobs, rows, tokens = map(np.concatenate, zip(*parts, strict=True))
        return jobs, rows, tokens

    def move(self, rows: np.ndarray) -> None:
        for kind, part in self._parts():
            kind.tips = rows[part].reshape(kind.tips.shape)

    def advance(self, forest: Forest, tokens: np.ndarray, scores: np.ndarray) -> list[Finished]:
        return [done for kind, part in self._parts() for done in kind.advance(forest, tokens[part], scores[part])]

    def _parts(self) -> list[tuple[Paths, slice]]:
        parts, start = [], 0
        for kind in self.kinds.values():
            parts += [(kind, slice(start, start := start + kind.tips.size))] * bool(kind.tips.size)
        return parts
