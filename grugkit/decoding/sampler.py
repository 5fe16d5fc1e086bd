"""From logits to the top-k tokens of all sequences at once. The result is that of transformers' own processors.

Penalties and bans touch only a row's *watched* tokens: those in its text, and a few special ones. All others keep
their order under any setting. So the vocabulary is searched once for each row, for its best unwatched tokens, and each
sequence then scores only that shortlist and the watched tokens.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ..serving.handler_features.constraints import ruled_out, stacked
from .attention import concatenate
from .constraints import NO_MASK, Restrictions
from .hardware import for_device
from .noise import Noise
from .sampling_params import SamplingParams, TokenPairs
from .scheduler import Memory
from .transfer import TransferBuffer, Upload
from .tree import NO_TOKEN, Forest

TIES = 8  # top_k keeps every token that ties with the k-th, so a shortlist holds a few more
MIN_TOP_TOKENS = 4  # greedy decoding needs more than one, to break a tie as `generate` does
MAX_SHORTLIST = 256
SCORES_AT_ONCE = {
    "cuda": 1 << 27,
    "mps": 1 << 24,
    "cpu": 1 << 19,
}  # bounds the working memory; on a CPU, to what its cache holds
SHORT_PROMPT = 1024  # tokens. Longer prompts get their own groups, so that short ones are not padded to their length.
# How a sequence chooses: its best tokens, a sample from a shortlist, or a sample from most of the vocabulary.
BEST, SAMPLE, SAMPLE_WIDE = METHODS = range(3)
WIDE_BYTES = 56  # for each token of the vocabulary, while a sequence sorts all of them


def methods_of(params: SamplingParams, jobs: np.ndarray) -> np.ndarray:
    is_wide = (params.top_k[jobs] == 0) | (params.top_k[jobs] > MAX_SHORTLIST)
    return np.where(params.do_sample[jobs], np.where(is_wide, SAMPLE_WIDE, SAMPLE), BEST)


def rows_at_once(device: torch.device, vocab_size: int) -> int:
    return max(for_device(SCORES_AT_ONCE, device) // vocab_size, 1)


def wide_at_once(device: torch.device, vocab_size: int) -> int:
    return max(rows_at_once(device, vocab_size) // 4, 1)


def less_working_memory(memory: Memory, params: SamplingParams, device: torch.device) -> Memory:
    """Allow for the sequences that sample from most of the vocabulary, of which only so many do at once."""
    wide = int((methods_of(params, np.arange(len(params.top_k))) == SAMPLE_WIDE).sum())
    each = WIDE_BYTES * params.vocab_size
    total = each * min(wide, wide_at_once(device, params.vocab_size))
    if total <= memory.free / 2:
        return memory._replace(free=memory.free - total)
    return memory._replace(row=memory.row + each)


class Sampler:
    """One step's sampling. It is built before the forward call, so that its arrays are uploaded with the inputs."""

    def __init__(
        self,
        params: SamplingParams,
        forest: Forest,
        jobs: np.ndarray,
        rows: np.ndarray,
        restrictions: Restrictions,
        noise: Noise,
        buffer: TransferBuffer,
    ) -> None:
        """`jobs` and `rows` have an entry for each sequence."""
        self.params = params
        self.forest = forest
        self.restrictions = restrictions
        self.noise = noise
        self.buffer = buffer
        self.rows_at_once = rows_at_once(noise.device, params.vocab_size)
        self.num_sequences = len(jobs)
        self.num_top_tokens = max(int(params.num_top_tokens[jobs].max()), MIN_TOP_TOKENS)

        samples = params.do_sample[jobs]
        self.streams = np.unique(noise.stream_of[jobs[samples]])
        methods = methods_of(params, jobs)
        length_classes = np.log2(1 + forest.prefix_lengths // SHORT_PROMPT).astype(int)
        is_masked = restrictions.mask_of != NO_MASK
        group_ids = (2 * length_classes[forest.tree_of[rows]] + is_masked) * len(METHODS) + methods

        self.groups = []
        for group_id in np.unique(group_ids).tolist():
            members = np.flatnonzero(group_ids == group_id)
            method = group_id % len(METHODS)
            size = wide_at_once(noise.device, params.vocab_size) if method == SAMPLE_WIDE else len(members)
            for start in range(0, len(members), size):
                part = members[start : start + size]
                self.groups.append(SamplerGroup(self, method, part, jobs[part], rows[part]))

    def start(self, logits: Tensor) -> None:
        """Queue all work on the device. `logits` is [rows, vocabulary]."""
        logits = logits.to(self.noise.device)
        noise = self.noise.draw(self.streams, logits.shape[1])
        results = [group.top_tokens(logits, noise) for group in self.groups]
        self._shapes = [result.shape for result in results]
        self._results = torch.cat([result.flatten() for result in results])

    def download(self) -> tuple[np.ndarray, np.ndarray]:
        """The top tokens and their scores, both [sequences, k] and best first, in one transfer."""
        results = self._results.cpu().numpy()
        if not results.max() < np.inf:  # which is also true of NaN
            raise FloatingPointError("a score is not finite")
        tokens = np.zeros((self.num_sequences, self.num_top_tokens), int)
        scores = np.full(tokens.shape, -np.inf, np.float32)
        start = 0
        for group, shape in zip(self.groups, self._shapes, strict=True):
            result = results[start : start + shape.numel()].reshape(shape)
            start += shape.numel()
            tokens[group.members, : shape[2]] = result[0]
            scores[group.members, : shape[2]] = result[1]
        is_forced = self.restrictions.forced != NO_TOKEN
        tokens[is_forced] = self.restrictions.forced[is_forced, None]
        return tokens, scores


class SamplerGroup:
    """Sequences that choose by the same method, each with parameters of its own.

    A parameter that none of them uses stays None, and its step is skipped.
    """

    masks: Upload | None = None  # [rows, vocabulary / 32], a bit for each token
    repetition_penalty: Upload | None = None
    banned: Upload | None = None
    forced: Upload | None = None
    token_counts: Upload | None = None
    tail_mass: Upload | None = None  # 1 - top_p
    min_p: Upload | None = None

    def __init__(self, sampler: Sampler, method: int, members: np.ndarray, jobs: np.ndarray, rows: np.ndarray) -> None:
        params = sampler.params
        forest = sampler.forest
        upload = sampler.buffer.add
        self.method = method
        self.members = members
        self.rows_at_once = sampler.rows_at_once
        self.shortlist_size = sampler.num_top_tokens

        # A row counts once for each mask that its sequences have.
        mask_of = sampler.restrictions.mask_of[members]
        _, firsts, row_index = np.unique(rows << 32 | mask_of - NO_MASK, return_index=True, return_inverse=True)
        distinct_rows = rows[firsts]
        if mask_of[0] != NO_MASK:
            masks = [sampler.restrictions.masks[index] for index in mask_of[firsts]]
            self.masks = upload(stacked(masks, params.vocab_size).view(np.int32))
        watched = params.watched(forest, jobs, distinct_rows)
        self.distinct_rows = upload(distinct_rows)
        self.row_index = upload(row_index)
        self.watched = upload(watched)
        # Beam search scores log-probabilities, which `_shortlist` puts after the logits of all rows.
        is_beam = params.num_beams[jobs] > 1
        self.has_beams = is_beam.any()
        self.score_index = upload(row_index + len(distinct_rows) * is_beam)

        if (params.repetition_penalty[jobs] != 1).any():
            self.repetition_penalty = upload(params.repetition_penalty[jobs, None])
        banned = params.banned(forest, jobs, rows)
        if len(banned.tokens):
            self.banned = upload(_locate(banned, watched, row_index))
        forced = params.forced(forest, jobs, rows)
        if len(forced.tokens):
            self.forced = upload(_locate(forced, watched, row_index))
        if params.counts_tokens[jobs].any():
            self.token_counts = upload(_count_watched(watched, forest.generated[distinct_rows]))
            self.presence_penalty = upload(params.presence_penalty[jobs, None])
            self.frequency_penalty = upload(params.frequency_penalty[jobs, None])
        if method != BEST:
            self._upload_sampling(sampler, jobs)

    def _upload_sampling(self, sampler: Sampler, jobs: np.ndarray) -> None:
        params = sampler.params
        upload = sampler.buffer.add
        top_k = np.minimum(params.top_k[jobs], params.vocab_size)
        top_k[top_k == 0] = params.vocab_size
        self.shortlist_size = int(top_k.max()) + TIES
        self.kth = upload(top_k[:, None] - 1)
        self.temperature = upload(params.temperature[jobs, None])
        if (params.top_p[jobs] < 1).any():
            self.tail_mass = upload(1 - params.top_p[jobs, None])
        if params.min_p[jobs].any():
            self.min_p = upload(params.min_p[jobs, None])
        self.needs_sorting = self.tail_mass is not None or top_k.min() < params.vocab_size
        self.noise_index = upload(sampler.streams.searchsorted(sampler.noise.stream_of[jobs, None]))

    def top_tokens(self, logits: Tensor, noise: Tensor) -> Tensor:
        """[2, sequences, k]: tokens, whose ids are exact as floats up to 2**24, and their scores."""
        device = logits.device
        watched = self.watched(device)
        row_index = self.row_index(device)
        tokens, scores = self._shortlists(logits, watched)
        scores = scores.flatten(0, 1).index_select(0, self.score_index(device))  # [sequences, shortlist]
        self._penalise(scores, watched, row_index)
        if self.method == BEST:
            scores, best = scores.topk(min(self.shortlist_size, scores.shape[1]))
            return torch.stack([tokens[row_index[:, None], best].float(), scores])

        tokens, scores = self._warp(tokens.index_select(0, row_index), scores)
        draws = scores.softmax(1) / noise[self.noise_index(device), tokens]
        draw, best = draws.max(1, keepdim=True)
        return torch.stack([tokens.gather(1, best).float(), draw])

    def _shortlists(self, logits: Tensor, watched: Tensor) -> tuple[Tensor, Tensor]:
        all_tokens = []
        all_scores = []
        rows = self.distinct_rows(logits.device)
        for start in range(0, len(rows), self.rows_at_once):
            chunk = slice(start, start + self.rows_at_once)
            own_logits = logits.index_select(0, rows[chunk])
            if self.masks:
                masks = self.masks(logits.device)[chunk].int().view(torch.uint8)
                own_logits.masked_fill_(ruled_out(masks, logits.shape[1]), -torch.inf)
            tokens, scores = _shortlist(own_logits, watched[chunk], self.shortlist_size, self.has_beams)
            all_tokens.append(tokens)
            all_scores.append(scores)
        return concatenate(all_tokens), concatenate(all_scores, dim=1)

    def _penalise(self, scores: Tensor, watched: Tensor, row_index: Tensor) -> None:
        """Apply the penalties and bans to `scores` in place, in transformers' order."""
        device = scores.device
        width = scores.shape[1]
        watched_scores = scores[:, : watched.shape[1]]
        if self.repetition_penalty:
            not_in_text = (watched & 1).float().index_select(0, row_index)
            penalty = torch.addcmul(not_in_text, 1 - not_in_text, self.repetition_penalty(device))
            negative = watched_scores.clamp(max=0).mul_(penalty)
            positive = watched_scores.clamp(min=0).div_(penalty)
            torch.add(negative, positive, out=watched_scores)
        if self.banned:
            sequences, columns = self.banned(device)
            scores.view(-1).index_fill_(0, sequences * width + columns, -torch.inf)
        if self.forced:
            sequences, columns = self.forced(device)
            scores.index_fill_(0, sequences, -torch.inf)
            scores.view(-1).index_fill_(0, sequences * width + columns, 0)
        if self.token_counts:
            counts = self.token_counts(device).index_select(0, row_index)
            watched_scores -= self.frequency_penalty(device) * counts + self.presence_penalty(device) * counts.sign()

    def _warp(self, tokens: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the temperature, top_k, top_p and min_p."""
        device = scores.device
        scores = scores / self.temperature(device)
        if self.needs_sorting:
            scores, order = scores.topk(min(self.shortlist_size, scores.shape[1]))
            tokens = tokens.gather(1, order)
            scores.masked_fill_(scores < scores.gather(1, self.kth(device)), -torch.inf)
        if self.tail_mass:
            in_tail = scores.flip(1).softmax(1).cumsum(1).flip(1) <= self.tail_mass(device)
            scores[:, 1:].masked_fill_(in_tail[:, 1:], -torch.inf)  # the best token always stays
        if self.min_p:
            probabilities = scores.softmax(1)
            floor = self.min_p(device) * probabilities.amax(1, keepdim=True)
            scores.masked_fill_(probabilities < floor, -torch.inf)
        return tokens, scores


def _locate(pairs: TokenPairs, watched: np.ndarray, row_index: np.ndarray) -> np.ndarray:
    """[2, pairs]: each pair's sequence, and the first column of `watched` that holds its token."""
    # With the row in its high bits, all of `watched` is one sorted array.
    sorted_keys = (np.arange(len(watched))[:, None] << 32 | watched).ravel()
    wanted = row_index[pairs.sequences] << 32 | 2 * pairs.tokens
    return np.array([pairs.sequences, sorted_keys.searchsorted(wanted) % watched.shape[1]])


def _count_watched(watched: np.ndarray, generated: np.ndarray) -> np.ndarray:
    """How often each row has generated each watched token, in the first column that holds that token."""
    counts = np.zeros(watched.shape, np.float32)
    rows, columns = _locate(TokenPairs.of(generated), watched, np.arange(len(watched)))
    np.add.at(counts, (rows, columns), 1)
    return counts


def _shortlist(logits: Tensor, watched: Tensor, size: int, with_log_probs: bool) -> tuple[Tensor, Tensor]:
    """Each row's watched tokens, and then its `size` best others. `logits` may be overwritten.

    Returns the tokens, [rows, shortlist], and their scores, [1 or 2, rows, shortlist]: the logits, and then the
    log-probabilities if those are asked for. A token that is listed twice scores only the first time.
    """
    table = logits.log_softmax(1, dtype=torch.float32) if with_log_probs else logits.float()
    watched_tokens = watched >> 1
    watched_scores = table.gather(1, watched_tokens)
    watched_scores[:, 1:].masked_fill_(watched_tokens[:, 1:] == watched_tokens[:, :-1], -torch.inf)
    other_scores, other_tokens = _top_k(table.scatter_(1, watched_tokens, -torch.inf), size)
    tokens = torch.cat([watched_tokens, other_tokens], 1)
    scores = torch.cat([watched_scores, other_scores], 1)
    if not with_log_probs:
        return tokens, scores[None]
    raw = logits.gather(1, tokens).float().masked_fill_(scores.isneginf(), -torch.inf)
    return tokens, torch.stack([raw, scores])


def _top_k(table: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As an unsorted `topk`, but faster: the k best scores lie in the k blocks with the highest maxima."""
    rows, size = table.shape
    if k >= size:
        return table, torch.arange(size, device=table.device).expand(rows, -1)
    block_size = math.isqrt(size // k)
    if block_size < 4:
        return table.topk(k, sorted=False)
    # Block b holds the tokens b, b + blocks, b + 2 * blocks, and so on. The remainder is always searched.
    blocks = size // block_size
    covered = blocks * block_size
    maxima = table[:, :covered].unflatten(1, (block_size, blocks)).amax(1)
    best_blocks = maxima.topk(k, sorted=False).indices
    in_best_blocks = best_blocks[:, :, None] + torch.arange(0, covered, blocks, device=table.device)
    remainder = torch.arange(covered, size, device=table.device).expand(rows, -1)
    tokens = torch.cat([in_best_blocks.flatten(1), remainder], 1)
    scores, best = table.gather(1, tokens).topk(k, sorted=False)
    return scores, tokens.gather(1, best)
