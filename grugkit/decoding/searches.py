"""One `generate` call each, as a walk over the tree.

A search stands on its `tips`. Each step it is offered the best next tokens of every tip, and moves on or finishes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .tree import Node, Tree

Offer = Sequence[tuple[int, float]]  # one tip's (token, score) pairs, best first
Step = tuple[Node, int]  # a prefix and a token to follow it
RULED_OUT = -1e9  # the score that transformers gives a beam that must not win


@dataclass(frozen=True)
class Ending:
    """When a sequence is over."""

    max_new_tokens: int
    eos: frozenset[int]
    completes_stop_string: Callable[[list[Step]], list[bool]] | None = None

    def __call__(self, steps: list[Step]) -> list[bool]:
        stops = self.completes_stop_string(steps) if self.completes_stop_string else [False] * len(steps)
        return [
            stop or token in self.eos or node.depth + 1 >= self.max_new_tokens
            for (node, token), stop in zip(steps, stops, strict=True)
        ]


class SinglePath:
    """Greedy decoding or sampling: take the one token on offer."""

    wants = 1

    def __init__(self, root: Node, ending: Ending) -> None:
        self.tips = [root]
        self.ending = ending
        self.result: tuple[int, ...] = ()

    def advance(self, offers: Sequence[Offer], tree: Tree) -> None:
        tip, (token, _) = self.tips[0], offers[0][0]
        if self.ending([(tip, token)])[0]:
            self.tips, self.result = [], (*tip.tokens(), token)
        else:
            self.tips = [tree.child(tip, token)]


class Hypothesis(NamedTuple):
    score: float
    tip: Node
    token: int


def _best(hypotheses: list[Hypothesis], count: int) -> list[Hypothesis]:
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)[:count]


class BeamSearch:
    """The beam search of transformers, decision for decision."""

    def __init__(
        self, root: Node, ending: Ending, beams: int, length_penalty: float, early_stopping: bool | str
    ) -> None:
        self.ending, self.beams = ending, beams
        self.length_penalty, self.early_stopping = length_penalty, early_stopping
        self.wants = max(2, 1 + len(ending.eos)) * beams  # enough to go on even if every beam offers every EOS
        self.tips = [root] * beams
        self.scores = [0.0] + [RULED_OUT] * (beams - 1)  # or all beams would take the same first token
        self.finished: list[Hypothesis] = []
        self.result: tuple[int, ...] = ()

    def advance(self, offers: Sequence[Offer], tree: Tree) -> None:
        length = self.tips[0].depth + 1
        candidates = _best(
            [
                Hypothesis(score + log_probability, tip, token)
                for tip, score, offer in zip(self.tips, self.scores, offers, strict=True)
                for token, log_probability in offer[: self.wants]
            ],
            self.wants,
        )
        ended = self.ending([(candidate.tip, candidate.token) for candidate in candidates])
        self._keep_finished([c for c, end in zip(candidates[: self.beams], ended, strict=False) if end], length)
        running = _best(
            [c._replace(score=c.score + RULED_OUT) if end else c for c, end in zip(candidates, ended, strict=True)],
            self.beams,
        )
        if all(ended) or self._is_settled(running[0].score, length):
            winner = (self.finished or candidates)[0]
            self.tips, self.result = [], (*winner.tip.tokens(), winner.token)
        else:
            self.tips = [tree.child(beam.tip, beam.token) for beam in running]
            self.scores = [beam.score for beam in running]

    def _keep_finished(self, ended: list[Hypothesis], length: int) -> None:
        scored = [beam._replace(score=beam.score / length**self.length_penalty) for beam in ended]
        self.finished = _best(self.finished + [beam for beam in scored if beam.score > RULED_OUT], self.beams)

    def _is_settled(self, best_running: float, length: int) -> bool:
        """Whether going on is not expected to better the finished beams."""
        full = len(self.finished) == self.beams
        if full and self.early_stopping is True:
            return True
        if self.early_stopping == "never" and self.length_penalty > 0:
            length = self.ending.max_new_tokens
        return best_running / length**self.length_penalty <= (self.finished[-1].score if full else RULED_OUT)


Search = SinglePath | BeamSearch
