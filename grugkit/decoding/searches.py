"""Greedy, sampled and beam search on the rows of the trees. Searches of one kind take their step together, as arrays.

In each step a search gets the top k tokens of its sequences. It then finishes, or names each one's next token.
"""

from typing import NamedTuple

import numpy as np

from .sampling_params import SamplingParams
from .tree import Forest

Finished = tuple[int, tuple[int, ...]]  # a job and its new tokens
RULED_OUT = np.float32(-1e9)  # the score that transformers gives a beam that must not win


class Sequences(NamedTuple):
    """All running sequences, with an entry for each."""

    jobs: np.ndarray
    rows: np.ndarray
    next_tokens: np.ndarray


class GreedySearch:
    """Takes each job's best token. A sampled token arrives as the only one, so this serves sampling too."""

    def __init__(self, params: SamplingParams, num_beams: int = 1) -> None:
        self.params = params
        self.num_beams = num_beams
        self.jobs = np.zeros(0, int)
        self.rows = np.zeros((0, num_beams), int)  # [jobs, beams]
        self.next_tokens = self.rows  # [jobs, beams]

    def add(self, jobs: np.ndarray, roots: np.ndarray) -> None:
        self.jobs = np.append(self.jobs, jobs)
        self.rows = np.vstack([self.rows, roots[:, None].repeat(self.num_beams, axis=1)])
        self.next_tokens = np.zeros_like(self.rows)  # `advance` sets them

    def keep(self, mask: np.ndarray) -> None:
        self.jobs = self.jobs[mask]
        self.rows = self.rows[mask]
        self.next_tokens = self.next_tokens[mask]

    def advance(self, forest: Forest, tokens: np.ndarray, scores: np.ndarray) -> list[Finished]:
        """`tokens` and `scores` are [sequences, k], best first."""
        tied_for_best = np.where(scores == scores[:, :1], tokens, tokens[:, :1])
        self.next_tokens = tied_for_best.min(axis=1, keepdims=True)  # `generate` takes the lowest id
        ended = self.params.would_end(forest, self.jobs, self.rows, self.next_tokens)[:, 0]
        finished = []
        for index in np.flatnonzero(ended):
            output = forest.output(self.rows[index, 0], self.next_tokens[index, 0])
            finished.append((int(self.jobs[index]), output))
        self.keep(~ended)
        return finished


class BeamSearch(GreedySearch):
    """The beam search of transformers, decision for decision."""

    def __init__(self, params: SamplingParams, num_beams: int, num_top_tokens: int) -> None:
        super().__init__(params, num_beams)
        self.num_top_tokens = num_top_tokens
        self.running_scores = np.zeros((0, num_beams), np.float32)
        self.finished_scores = self.running_scores  # best first
        self.best_outputs: dict[int, tuple[int, ...]] = {}

    def add(self, jobs: np.ndarray, roots: np.ndarray) -> None:
        super().add(jobs, roots)
        scores = np.full((len(jobs), self.num_beams), RULED_OUT)
        self.finished_scores = np.vstack([self.finished_scores, scores])
        scores[:, 0] = 0  # only one beam counts at first, or all would take the same token
        self.running_scores = np.vstack([self.running_scores, scores])

    def keep(self, mask: np.ndarray) -> None:
        for job in self.jobs[~mask].tolist():
            self.best_outputs.pop(job, None)
        super().keep(mask)
        self.running_scores = self.running_scores[mask]
        self.finished_scores = self.finished_scores[mask]

    def advance(self, forest: Forest, tokens: np.ndarray, scores: np.ndarray) -> list[Finished]:
        # The best continuations of each job, over all its beams: [jobs, k].
        each_job = np.arange(len(self.jobs))[:, None]
        per_beam = min(self.num_top_tokens, tokens.shape[1])
        totals = self.running_scores.reshape(-1, 1) + scores[:, :per_beam]
        totals = totals.reshape(len(self.jobs), -1)
        best = _best(totals, self.num_top_tokens)
        totals = totals[each_job, best]
        rows = self.rows[each_job, best // per_beam]
        tokens = tokens[:, :per_beam].reshape(len(self.jobs), -1)[each_job, best]
        ended = self.params.would_end(forest, self.jobs, rows, tokens)
        length = forest.depth_of(rows[:, 0]) + 1

        # Those among the first `num_beams` that end become finished beams.
        final_scores = np.where(ended, totals / self._length_divisor(length)[:, None], RULED_OUT)[:, : self.num_beams]
        for index in np.flatnonzero(final_scores.max(axis=1) > self.finished_scores[:, 0]):
            pick = final_scores[index].argmax()
            self.best_outputs[int(self.jobs[index])] = forest.output(rows[index, pick], tokens[index, pick])
        all_finished = np.hstack([self.finished_scores, final_scores])
        self.finished_scores = -np.sort(-all_finished, axis=1)[:, : self.num_beams]

        # The best of the others go on.
        totals = totals + ended * RULED_OUT
        running = _best(totals, self.num_beams)
        self.rows = rows[each_job, running]
        self.next_tokens = tokens[each_job, running]
        self.running_scores = totals[each_job, running]

        done = ended.all(axis=1) | self._cannot_improve(length)
        finished = []
        for index in np.flatnonzero(done):
            job = int(self.jobs[index])
            finished.append((job, self.best_outputs.get(job) or forest.output(rows[index, 0], tokens[index, 0])))
        self.keep(~done)
        return finished

    def _length_divisor(self, length: np.ndarray) -> np.ndarray:
        return (length ** self.params.length_penalty[self.jobs]).astype(np.float32)

    def _cannot_improve(self, length: np.ndarray) -> np.ndarray:
        """transformers' rule for stopping: going on is not expected to beat the finished beams."""
        params = self.params
        worst_finished = self.finished_scores[:, -1]
        assumes_longest = params.never_stops_early[self.jobs] & (params.length_penalty[self.jobs] > 0)
        best_length = np.where(assumes_longest, params.max_new_tokens[self.jobs], length)
        best_possible = self.running_scores[:, 0] / self._length_divisor(best_length)
        has_enough = params.stops_early[self.jobs] & (worst_finished > RULED_OUT)
        return has_enough | (best_possible <= worst_finished)


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-scores, axis=1, kind="stable")[:, :count]


class Searches:
    """All running searches. Their sequences are numbered one kind after another."""

    def __init__(self, params: SamplingParams) -> None:
        self.params = params
        self.by_kind: dict[tuple[int, int], GreedySearch] = {}
        kinds = set(zip(params.num_beams.tolist(), params.num_top_tokens.tolist(), strict=True))
        for num_beams, num_top_tokens in sorted(kinds):
            if num_beams == 1:
                self.by_kind[num_beams, num_top_tokens] = GreedySearch(params)
            else:
                self.by_kind[num_beams, num_top_tokens] = BeamSearch(params, num_beams, num_top_tokens)

    def add(self, jobs: np.ndarray, roots: np.ndarray) -> None:
        """Start these jobs, each on the row of its prompt."""
        for (num_beams, num_top_tokens), search in self.by_kind.items():
            mask = (self.params.num_beams[jobs] == num_beams) & (self.params.num_top_tokens[jobs] == num_top_tokens)
            search.add(jobs[mask], roots[mask])

    def drop(self, jobs: np.ndarray) -> None:
        for search in self.by_kind.values():
            search.keep(~np.isin(search.jobs, jobs))

    def sequences(self) -> Sequences:
        searches = self.by_kind.values()
        return Sequences(
            np.concatenate([search.jobs.repeat(search.num_beams) for search in searches]),
            np.concatenate([search.rows.ravel() for search in searches]),
            np.concatenate([search.next_tokens.ravel() for search in searches]),
        )

    def move_to(self, rows: np.ndarray) -> None:
        for search, span in self._spans():
            search.rows = rows[span].reshape(search.rows.shape)

    def advance(self, forest: Forest, tokens: np.ndarray, scores: np.ndarray) -> list[Finished]:
        finished = []
        for search, span in self._spans():
            finished += search.advance(forest, tokens[span], scores[span])
        return finished

    def _spans(self) -> list[tuple[GreedySearch, slice]]:
        """Each search that has sequences, with their numbers."""
        spans = []
        start = 0
        for search in self.by_kind.values():
            if search.rows.size:
                spans.append((search, slice(start, start + search.rows.size)))
                start += search.rows.size
        return spans
