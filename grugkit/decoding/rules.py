"""What each job asks for, as arrays with an entry per job, so that a step costs the same for any mix of settings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .tree import NO_TOKEN, Forest, padded

Pairs = tuple[np.ndarray, np.ndarray]  # places in a list of jobs, and a token for each


class StopTest(NamedTuple):
    span: int  # how many last tokens it needs
    completes: Callable[[np.ndarray], np.ndarray]  # [sequences, span] -> whether each ends in a stop string


class Rules:
    def __init__(
        self, keywords: Sequence[Mapping[str, Any]], stops: Sequence[StopTest | None], vocabulary: int
    ) -> None:
        def numbers(name: str, off: Any, kind: type = np.float64) -> np.ndarray:
            return np.array([off if job.get(name) is None else job[name] for job in keywords], kind)

        def ids(name: str) -> np.ndarray:
            given: Iterator[list[int]] = (
                [] if job.get(name) is None else np.ravel(job[name]).tolist() for job in keywords
            )
            return padded([[token for token in tokens if 0 <= token < vocabulary] for tokens in given])

        self.vocabulary = vocabulary
        self.beams, self.samples = numbers("num_beams", 1, int), numbers("do_sample", False, bool)
        self.most, self.fewest = numbers("max_new_tokens", 0, int), numbers("min_new_tokens", 0, int)
        self.penalty, self.ngram = numbers("repetition_penalty", 1), numbers("no_repeat_ngram_size", 0, int)
        self.presence, self.frequency = numbers("presence_penalty", 0), numbers("frequency_penalty", 0)
        self.counts = (self.presence != 0) | (self.frequency != 0)  # whether a job counts its new tokens
        self.temperature, self.top_k = numbers("temperature", 1), numbers("top_k", 0, int)
        self.top_p, self.min_p = numbers("top_p", 1), numbers("min_p", 0)
        self.length_penalty = numbers("length_penalty", 1)
        self.stops_early = np.array([job.get("early_stopping") is True for job in keywords])
        self.never_early = np.array([job.get("early_stopping") == "never" for job in keywords])
        self.eos, self.suppressed = ids("eos_token_id"), ids("suppress_tokens")
        self.forced_bos, self.forced_eos = ids("forced_bos_token_id"), ids("forced_eos_token_id")
        named = np.hstack([self.eos, self.suppressed, self.forced_bos, self.forced_eos])
        self.special = np.union1d(named[named != NO_TOKEN], [0]).astype(np.int32)  # 0 also stands in for padding
        # A beam search wants enough candidates to go on even if every beam offers every EOS.
        self.wants = np.where(self.beams > 1, np.maximum(2, 1 + (self.eos != NO_TOKEN).sum(axis=1)) * self.beams, 1)
        self.stop_tests = list(dict.fromkeys(filter(None, stops)))
        self.stop_test = np.array([self.stop_tests.index(stop) if stop else -1 for stop in stops])

    def ends(self, forest: Forest, jobs: np.ndarray, rows: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Whether each token would end its job's sequence. `rows` and `tokens` are [jobs, candidates]."""
        ended = (tokens[:, :, None] == self.eos[jobs, None]).any(axis=2)
        ended |= forest.depth_of(rows) + 1 >= self.most[jobs, None]
        for number, test in enumerate(self.stop_tests):
            if (open_ := ~ended & (self.stop_test[jobs, None] == number)).any():
                tails = forest.sequences(rows[open_], last=test.span)[1]
                ended[open_] = test.completes(np.column_stack([tails[:, 1:], tokens[open_]]))
        return ended

    def watched(self, forest: Forest, jobs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The tokens whose scores these jobs may change in each row, sorted and with repeats.

        Each is written as twice its id, plus 1 if it is not from the row's own text.
        """
        parts = [np.broadcast_to(2 * self.special + 1, (len(rows), len(self.special)))]
        if (self.penalty[jobs] != 1).any() or self.ngram[jobs].any() or self.counts[jobs].any():
            trees = forest.tree_of[rows]
            seen = np.hstack([forest.distinct[trees, : forest.variety[trees].max()], forest.written[rows]])
            parts.append(np.where((seen == NO_TOKEN) | (seen >= self.vocabulary), 1, 2 * seen))
        return np.sort(np.hstack(parts), axis=1)

    def banned(self, forest: Forest, jobs: np.ndarray, rows: np.ndarray) -> Pairs:
        """The tokens that may not follow each job's row."""
        too_soon = (forest.depth_of(rows) < self.fewest[jobs])[:, None]
        pairs = [_pairs(np.where(too_soon, self.eos[jobs], NO_TOKEN)), _pairs(self.suppressed[jobs])]
        places, tokens = zip(*pairs, *self._repeats(forest, jobs, rows), strict=True)
        return np.concatenate(places), np.concatenate(tokens)

    def _repeats(self, forest: Forest, jobs: np.ndarray, rows: np.ndarray) -> Iterator[Pairs]:
        """Tokens that would complete an n-gram which the prompt or the new tokens already hold."""
        for size in set(self.ngram[jobs].tolist()) - {0}:
            places = np.flatnonzero(self.ngram[jobs] == size)
            sequences, tails = forest.sequences(rows[places], last=size - 1, whole=True)
            following = sequences[:, size - 1 :]
            starts = following.shape[1]
            match = (sequences[:, :starts] != NO_TOKEN) & (following != NO_TOKEN) & (following < self.vocabulary)
            for offset in range(size - 1):
                match &= sequences[:, offset : offset + starts] == tails[:, offset, None]
            found = np.unravel_index(np.flatnonzero(match), match.shape)
            yield places[found[0]], following[found]

    def forced(self, forest: Forest, jobs: np.ndarray, rows: np.ndarray) -> Pairs:
        """The only tokens that may follow, for the rows that have such."""
        if not self.forced_bos.size + self.forced_eos.size:
            return jobs[:0], jobs[:0]
        depths = forest.depth_of(rows)
        last = (depths + 1 == self.most[jobs]) & (self.forced_eos[jobs] != NO_TOKEN).any(axis=1)
        first = (forest.lengths[forest.tree_of[rows]] + depths == 1) & ~last
        ids = ((last, self.forced_eos), (first, self.forced_bos))
        return _pairs(np.hstack([np.where(when[:, None], tokens[jobs], NO_TOKEN) for when, tokens in ids]))


def _pairs(table: np.ndarray) -> Pairs:
    present = table != NO_TOKEN
    return present.nonzero()[0], table[present]
