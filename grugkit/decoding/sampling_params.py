"""Every job's parameters as arrays with an entry per job, so that a step costs the same for any mix of settings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..profiles.parameters import OFF
from .tree import NO_TOKEN, Forest, padded

# The keywords that the trees implement. A job that uses any other goes to plain `generate`.
IMPLEMENTED = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p"),
    *("num_beams", "length_penalty", "early_stopping"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size"),
    *("min_new_tokens", "max_new_tokens", "stop_strings"),
    *("thinking_budget", "json_schema", "choices"),
    *("suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("eos_token_id", "pad_token_id", "bos_token_id", "use_cache"),
    "prompt_lookup_num_tokens",  # which changes no text
}


class TokenPairs(NamedTuple):
    """Tokens, each with the index of the sequence that it belongs to."""

    sequences: np.ndarray
    tokens: np.ndarray

    @classmethod
    def of(cls, table: np.ndarray) -> "TokenPairs":
        """The entries of a padded table, [sequences, tokens]."""
        present = table != NO_TOKEN
        return cls(present.nonzero()[0], table[present])


class StopTest(NamedTuple):
    span: int  # how many last tokens it needs
    matches: Callable[[np.ndarray], np.ndarray]  # [sequences, span] -> whether each ends in a stop string


class SamplingParams:
    """The parameters of all jobs. In its methods, `jobs` and `rows` have an entry for each sequence."""

    def __init__(
        self,
        keywords: Sequence[Mapping[str, Any]],
        stop_tests: Sequence[StopTest | None],
        vocab_size: int,
        answer_stops: Sequence[Any] = (),
    ) -> None:
        """`answer_stops` has an `AnswerStop` or None for each job."""

        def numbers(name: str) -> np.ndarray:
            values = [OFF[name] if job.get(name) is None else job[name] for job in keywords]
            return np.array(values, type(OFF[name]))

        def token_ids(name: str) -> np.ndarray:
            lists = [np.array(job.get(name)).ravel().tolist() for job in keywords]
            return padded([[token for token in ids if token is not None and 0 <= token < vocab_size] for ids in lists])

        self.vocab_size = vocab_size
        self.do_sample = numbers("do_sample")
        self.temperature = numbers("temperature")
        self.top_k = numbers("top_k")
        self.top_p = numbers("top_p")
        self.min_p = numbers("min_p")

        self.num_beams = numbers("num_beams")
        self.length_penalty = numbers("length_penalty")
        self.stops_early = np.array([job.get("early_stopping") is True for job in keywords])
        self.never_stops_early = np.array([job.get("early_stopping") == "never" for job in keywords])

        self.repetition_penalty = numbers("repetition_penalty")
        self.no_repeat_ngram_size = numbers("no_repeat_ngram_size")
        self.presence_penalty = numbers("presence_penalty")
        self.frequency_penalty = numbers("frequency_penalty")
        self.counts_tokens = (self.presence_penalty != 0) | (self.frequency_penalty != 0)

        self.min_new_tokens = numbers("min_new_tokens")
        self.max_new_tokens = numbers("max_new_tokens")
        self.stop_tests = list(dict.fromkeys(filter(None, stop_tests)))
        self.stop_test_of = np.array([self.stop_tests.index(test) if test else -1 for test in stop_tests])
        self.answer_stops = {job: stop for job, stop in enumerate(answer_stops) if stop}

        self.eos = token_ids("eos_token_id")
        self.suppressed = token_ids("suppress_tokens")
        self.forced_bos = token_ids("forced_bos_token_id")
        self.forced_eos = token_ids("forced_eos_token_id")
        special = np.hstack([self.eos, self.suppressed, self.forced_bos, self.forced_eos])
        self.special = np.union1d(special[special != NO_TOKEN], [0]).astype(np.int32)  # 0 is also used as padding

        # A beam search needs enough top tokens to go on even if every beam's best tokens are all EOS.
        per_beam = np.maximum(2, 1 + (self.eos != NO_TOKEN).sum(axis=1))
        self.num_top_tokens = np.where(self.num_beams > 1, per_beam * self.num_beams, 1)

    def would_end(self, forest: Forest, jobs: np.ndarray, rows: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Whether each token would end its job's sequence. Here `rows` and `tokens` are [jobs, k]."""
        ends = (tokens[:, :, None] == self.eos[jobs, None]).any(axis=2)
        ends |= forest.depth_of(rows) + 1 >= self.max_new_tokens[jobs, None]
        for number, test in enumerate(self.stop_tests):
            to_test = ~ends & (self.stop_test_of[jobs, None] == number)
            if to_test.any():
                _, tails = forest.token_table(rows[to_test], tail=test.span)
                ends[to_test] = test.matches(np.column_stack([tails[:, 1:], tokens[to_test]]))
        if self.answer_stops:
            for index, rank in zip(*np.nonzero(~ends), strict=True):
                stop = self.answer_stops.get(jobs[index])
                if stop and stop.may_end_at(int(tokens[index, rank])):
                    output = forest.output(rows[index, rank], tokens[index, rank])
                    ends[index, rank] = stop.has_ended(output)
        return ends

    def watched(self, forest: Forest, jobs: np.ndarray, distinct_rows: np.ndarray) -> np.ndarray:
        """The tokens whose scores these jobs may change in each row, sorted and with repeats.

        Each is encoded as twice its id, plus 1 if it is not from the row's own text.
        """
        parts = [np.broadcast_to(2 * self.special + 1, (len(distinct_rows), len(self.special)))]
        penalises = (self.repetition_penalty[jobs] != 1) | self.counts_tokens[jobs]
        if penalises.any() or self.no_repeat_ngram_size[jobs].any():
            trees = forest.tree_of[distinct_rows]
            in_prefix = forest.distinct_tokens[trees, : forest.distinct_counts[trees].max()]
            in_text = np.hstack([in_prefix, forest.generated[distinct_rows]])
            is_padding = (in_text == NO_TOKEN) | (in_text >= self.vocab_size)
            parts.append(np.where(is_padding, 1, 2 * in_text))
        return np.sort(np.hstack(parts), axis=1)

    def banned(self, forest: Forest, jobs: np.ndarray, rows: np.ndarray) -> TokenPairs:
        """The tokens that may not come next."""
        too_short = forest.depth_of(rows) < self.min_new_tokens[jobs]
        bans = [
            TokenPairs.of(np.where(too_short[:, None], self.eos[jobs], NO_TOKEN)),
            TokenPairs.of(self.suppressed[jobs]),
        ]
        sizes = self.no_repeat_ngram_size[jobs]
        for size in set(sizes.tolist()) - {0}:
            bans.append(self._repeated_ngrams(forest, np.flatnonzero(sizes == size), rows, size))
        sequences = np.concatenate([ban.sequences for ban in bans])
        return TokenPairs(sequences, np.concatenate([ban.tokens for ban in bans]))

    def _repeated_ngrams(self, forest: Forest, sequences: np.ndarray, rows: np.ndarray, size: int) -> TokenPairs:
        """The tokens that would complete an n-gram which the prompt or the new tokens already hold."""
        table, tails = forest.token_table(rows[sequences], tail=size - 1, whole_prefix=True)
        last_tokens = table[:, size - 1 :]  # of the n-gram that starts in each column
        starts = last_tokens.shape[1]
        match = (table[:, :starts] != NO_TOKEN) & (last_tokens != NO_TOKEN) & (last_tokens < self.vocab_size)
        for offset in range(size - 1):
            match &= table[:, offset : offset + starts] == tails[:, offset, None]
        found = np.unravel_index(np.flatnonzero(match), match.shape)
        return TokenPairs(sequences[found[0]], last_tokens[found])

    def forced(self, forest: Forest, jobs: np.ndarray, rows: np.ndarray) -> TokenPairs:
        """The only tokens that may come next, for the sequences that have such."""
        if not self.forced_bos.size and not self.forced_eos.size:
            return TokenPairs(jobs[:0], jobs[:0])
        depths = forest.depth_of(rows)
        has_forced_eos = (self.forced_eos[jobs] != NO_TOKEN).any(axis=1)
        at_end = (depths + 1 == self.max_new_tokens[jobs]) & has_forced_eos
        at_start = (forest.prefix_lengths[forest.tree_of[rows]] + depths == 1) & ~at_end
        eos = np.where(at_end[:, None], self.forced_eos[jobs], NO_TOKEN)
        bos = np.where(at_start[:, None], self.forced_bos[jobs], NO_TOKEN)
        return TokenPairs.of(np.hstack([eos, bos]))
