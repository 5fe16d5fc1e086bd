"""From logits to the tokens on offer, for all rows at once. The result is that of transformers' own processors.

Penalties and bans touch only a row's watched tokens: those in its text, and a few special ones. All others keep their
order under any setting. So the vocabulary is searched once for each row, for its best unwatched tokens, and each search
then scores only those and the watched ones.
"""

import math

import numpy as np
import torch
from torch import Tensor

from .noise import Noise
from .parcel import Parcel
from .rules import Pairs, Rules
from .tree import NO_TOKEN, Forest

TIES = 8  # top_k keeps every token that ties with the k-th, so a shortlist holds a few more
LONGEST_SHORTLIST = 256
SCORES_AT_ONCE = {"cuda": 1 << 27, "cpu": 1 << 19}  # bounds the working memory; on a CPU, to what its cache holds
SHORT_TEXT = 1024  # tokens. Longer texts choose apart, or every row would be padded to watch as many as they do.
RANKS, SAMPLES, SAMPLES_WIDELY = range(3)


class Choice:
    """One step's choice for these tips. It is planned before the forward call, so that its arrays travel with it."""

    def __init__(
        self, rules: Rules, forest: Forest, jobs: np.ndarray, rows: np.ndarray, noise: Noise, parcel: Parcel
    ) -> None:
        self.rules, self.forest, self.noise, self.parcel = rules, forest, noise, parcel
        self.at_once = max(SCORES_AT_ONCE.get(noise.device.type, 1 << 24) // rules.vocabulary, 1)  # rows
        samples, top_k = rules.samples[jobs], rules.top_k[jobs]
        self.streams = np.unique(noise.stream_of[jobs[samples]])
        self.shape = len(jobs), max(int(rules.wants[jobs].max()), 4)  # some offers to spare, for ties
        ways = samples * (1 + ((top_k == 0) | (top_k > LONGEST_SHORTLIST)))
        kinds = 3 * np.log2(1 + forest.lengths // SHORT_TEXT).astype(int)[forest.tree_of[rows]] + ways
        self.panels = []
        for kind in np.unique(kinds).tolist():
            tips, way = np.flatnonzero(kinds == kind), kind % 3
            size = max(self.at_once // 4, 1) if way == SAMPLES_WIDELY else len(tips)
            for part in (tips[start : start + size] for start in range(0, len(tips), size)):
                self.panels.append(Panel(self, way, part, jobs[part], rows[part]))

    def start(self, logits: Tensor) -> None:
        """Queue all work on the device. `logits` is [rows, vocabulary]."""
        logits, noise = logits.to(self.noise.device), self.noise.draw(self.streams, logits.shape[1])
        picks = [panel.pick(logits, noise) for panel in self.panels]
        self._shapes = [pick.shape for pick in picks]
        self._picks = torch.cat([pick.flatten() for pick in picks])

    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        """The tokens on offer and their scores, both [tips, offers] and best first. This is the step's one download."""
        picks = self._picks.cpu().numpy()
        if np.isnan(picks).any():
            raise FloatingPointError("the model's scores are not numbers; load it with dtype='bfloat16' or 'float32'")
        tokens, scores = np.zeros(self.shape, int), np.full(self.shape, -np.inf, np.float32)
        for panel, shape in zip(self.panels, self._shapes, strict=True):
            part, picks = picks[: shape.numel()], picks[shape.numel() :]
            tokens[panel.tips, : shape[2]], scores[panel.tips, : shape[2]] = part.reshape(shape)
        return tokens, scores


class Panel:
    """Tips that choose in the same way, each with parameters of its own."""

    def __init__(self, choice: Choice, way: int, tips: np.ndarray, jobs: np.ndarray, rows: np.ndarray) -> None:
        rules, forest, add = choice.rules, choice.forest, choice.parcel.add
        self.way, self.tips, self.at_once = way, tips, choice.at_once
        distinct, places = np.unique(rows, return_inverse=True)
        watched, beams = rules.watched(forest, jobs, distinct), rules.beams[jobs] > 1
        self.rows, self.places, self.watched, self.any_beams = add(distinct), add(places), add(watched), beams.any()
        self.score_places = add(places + len(distinct) * beams)
        self.penalty = add(rules.penalty[jobs, None]) if (rules.penalty[jobs] != 1).any() else None
        edits = [_columns(watched, places, find(forest, jobs, rows)) for find in (rules.banned, rules.forced)]
        self.banned, self.forced = (None if edit is None else add(edit) for edit in edits)
        self.written = add(_counts(watched, forest.written[distinct])) if rules.counts[jobs].any() else None
        if self.written:
            self.presence, self.frequency = add(rules.presence[jobs, None]), add(rules.frequency[jobs, None])
        self.count = choice.shape[1]  # of the best unwatched tokens
        if way != RANKS:
            top_k = np.where(rules.top_k[jobs] > 0, np.minimum(rules.top_k[jobs], rules.vocabulary), rules.vocabulary)
            self.count = int(top_k.max()) + TIES
            self.temperature, self.kth = add(rules.temperature[jobs, None]), add(top_k[:, None] - 1)
            self.tail = add(1 - rules.top_p[jobs, None]) if (rules.top_p[jobs] < 1).any() else None
            self.min_p = add(rules.min_p[jobs, None]) if rules.min_p[jobs].any() else None
            self.needs_order = self.tail is not None or top_k.min() < rules.vocabulary
            self.noise_rows = add(choice.streams.searchsorted(choice.noise.stream_of[jobs, None]))

    def pick(self, logits: Tensor, noise: Tensor) -> Tensor:
        """[2, tips, offers]: tokens, whose ids are exact as floats up to 2**24, and scores."""
        device, watched = logits.device, self.watched(logits.device)
        parts = zip(self.rows(device).split(self.at_once), watched.split(self.at_once), strict=True)
        found = [_candidates(logits.index_select(0, rows), own, self.count, self.any_beams) for rows, own in parts]
        tokens, scores = found[0] if len(found) == 1 else (torch.cat(each, dim=-2) for each in zip(*found, strict=True))
        scores, places = scores.flatten(0, 1).index_select(0, self.score_places(device)), self.places(device)
        if self.penalty:
            unseen = (watched & 1).float().index_select(0, places)
            penalty, own = torch.addcmul(unseen, 1 - unseen, self.penalty(device)), scores[:, : watched.shape[1]]
            torch.add(own.clamp(max=0).mul_(penalty), own.clamp(min=0).div_(penalty), out=own)
        if self.banned:
            tips, columns = self.banned(device)
            scores.view(-1).index_fill_(0, tips * scores.shape[1] + columns, -torch.inf)
        if self.forced:
            tips, columns = self.forced(device)
            scores.index_fill_(0, tips, -torch.inf).view(-1).index_fill_(0, tips * scores.shape[1] + columns, 0)
        if self.written:
            counts = self.written(device).index_select(0, places)
            scores[:, : watched.shape[1]] -= self.frequency(device) * counts + self.presence(device) * counts.sign()
        if self.way == RANKS:
            scores, best = scores.topk(min(self.count, scores.shape[1]))
            return torch.stack([tokens[places[:, None], best].float(), scores])
        tokens, scores = self._warp(tokens.index_select(0, places), scores)
        odds, best = (scores.softmax(1) / noise[self.noise_rows(device), tokens]).max(1, keepdim=True)
        return torch.stack([tokens.gather(1, best).float(), odds])

    def _warp(self, tokens: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        device = scores.device
        scores = scores / self.temperature(device)
        if self.needs_order:
            scores, order = scores.topk(min(self.count, scores.shape[1]))
            tokens = tokens.gather(1, order)
            scores.masked_fill_(scores < scores.gather(1, self.kth(device)), -torch.inf)
        if self.tail:
            unlikely = scores.flip(1).softmax(1).cumsum(1).flip(1) <= self.tail(device)
            scores[:, 1:].masked_fill_(unlikely[:, 1:], -torch.inf)
        if self.min_p:
            odds = scores.softmax(1)
            scores.masked_fill_(odds < self.min_p(device) * odds.amax(1, keepdim=True), -torch.inf)
        return tokens, scores


def _columns(watched: np.ndarray, places: np.ndarray, pairs: Pairs) -> np.ndarray | None:
    """[2, pairs]: each one's tip, and where its token first stands among those that the tip's row watches."""
    tips, tokens = pairs
    if not len(tips):
        return None
    keys = (np.arange(len(watched))[:, None] << 32 | watched).ravel()
    return np.array([tips, keys.searchsorted(places[tips] << 32 | 2 * tokens) % watched.shape[1]])


def _counts(watched: np.ndarray, written: np.ndarray) -> np.ndarray:
    """How often each row has written each token that it watches, in the column where that token first stands."""
    counts, present = np.zeros(watched.shape, np.float32), written != NO_TOKEN
    if (pairs := _columns(watched, np.arange(len(watched)), (present.nonzero()[0], written[present]))) is not None:
        np.add.at(counts, tuple(pairs), 1)
    return counts


def _candidates(logits: Tensor, watched: Tensor, count: int, normalised: bool) -> tuple[Tensor, Tensor]:
    """Each row's watched tokens and then its `count` best others. `logits` may be written over.

    Gives the tokens [rows, candidates], and [1 or 2, rows, candidates]: their logits, and log-probabilities if
    `normalised`. A token that stands there twice scores only the first time.
    """
    table, tokens = logits.log_softmax(1, dtype=torch.float32) if normalised else logits.float(), watched >> 1
    own = table.gather(1, tokens)
    own[:, 1:].masked_fill_(tokens[:, 1:] == tokens[:, :-1], -torch.inf)
    others, ids = _top(table.scatter_(1, tokens, -torch.inf), count)
    tokens, scores = torch.cat([tokens, ids], 1), torch.cat([own, others], 1)
    if not normalised:
        return tokens, scores[None]
    raw = logits.gather(1, tokens).float().masked_fill_(scores.isneginf(), -torch.inf)
    return tokens, torch.stack([raw, scores])


def _top(table: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `topk` in any order, with one pass over the table: the best lie in the blocks whose own best are best."""
    rows, size = table.shape
    if count >= size:
        return table, torch.arange(size, device=table.device).expand(rows, -1)
    if (block := math.isqrt(size // count)) < 4:
        return table.topk(count, sorted=False)
    blocks = size // block
    best = table[:, : blocks * block].unflatten(1, (block, blocks)).amax(1).topk(count, sorted=False)[1]
    within, rest = (
        torch.arange(*span, device=table.device) for span in ((0, blocks * block, blocks), (blocks * block, size))
    )
    ids = torch.cat([(best[:, :, None] + within).flatten(1), rest.expand(rows, -1)], 1)
    scores, places = table.gather(1, ids).topk(count, sorted=False)
    return scores, ids.gather(1, places)
