"""From logits to the tokens on offer, for all rows at once. The result is that of transformers' own processors.

Penalties and bans touch only a row's watched tokens: those in its text, and a few special ones. All others keep their
order under any setting. So the vocabulary is searched once for each row, for its best unwatched tokens, and each search
then scores only those and the watched ones.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .parcel import Parcel
from .rules import Pairs, Rules
from .tree import NO_TOKEN, Forest, Tree

TIES = 8  # top_k keeps every token that ties with the k-th, so a shortlist holds a few more
LONGEST_SHORTLIST = 256
SCORES_AT_ONCE = {"cuda": 1 << 26, "cpu": 1 << 19}  # bounds the working memory; on a CPU, to what its cache holds
BLOCK = 64


class Noise:
    """The randomness of seeded `generate`, a stream for each seed of each tree.

    `torch.multinomial` takes the argmax of probabilities over exponential noise. Drawing that noise once a step
    lets every setting with the same seed share it, and each still gets the token that it would get alone.
    """

    def __init__(self, seeds: Sequence[int | None], device: torch.device) -> None:
        self.seeds, self.device = seeds, device
        self.stream_of = np.zeros(len(seeds), int)  # for each job
        self.streams: dict[int, torch.Generator] = {}
        self._numbers = itertools.count()

    def start(self, tree: Tree) -> None:
        streams: dict[int, int] = {}
        for job in tree.jobs.tolist():
            if (seed := self.seeds[job]) is not None:
                if seed not in streams:
                    streams[seed] = next(self._numbers)
                    self.streams[streams[seed]] = torch.Generator(self.device).manual_seed(seed)
                self.stream_of[job] = streams[seed]

    def draw(self, streams: np.ndarray, vocabulary: int) -> Tensor:
        """The next noise of these streams. All others have ended."""
        self.streams = {stream: self.streams[stream] for stream in streams.tolist()}
        noise = torch.empty(len(streams), vocabulary, device=self.device)
        for row, generator in zip(noise, self.streams.values(), strict=True):
            row.exponential_(generator=generator)
        return noise


@functools.cache
def noise_matches_multinomial(device: torch.device) -> bool:
    """Whether this device's `torch.multinomial` works the way that `Noise` relies on."""
    if device.type == "meta":  # the workers will ask again, of their own devices
        return True
    probabilities = torch.full((1, 1000), 1e-3, device=device)
    ours, theirs = (torch.Generator(device).manual_seed(0) for _ in range(2))
    return all(
        (probabilities / torch.empty(1000, device=device).exponential_(generator=ours)).argmax()
        == torch.multinomial(probabilities, 1, generator=theirs)
        for _ in range(4)
    )


class Choice:
    """One step's choice for these tips. It is planned before the forward call, so that its arrays travel with it."""

    def __init__(
        self, rules: Rules, forest: Forest, jobs: np.ndarray, rows: np.ndarray, noise: Noise, parcel: Parcel
    ) -> None:
        self.rules, self.forest, self.noise, self.parcel = rules, forest, noise, parcel
        self.device, self.tips = noise.device, len(jobs)
        self.at_once = max(SCORES_AT_ONCE.get(self.device.type, 1 << 24) // rules.vocabulary, 1)
        self.watched = self._watched(jobs)
        self.sent_watched = parcel.add(self.watched)
        samples, top_k = rules.samples[jobs], rules.top_k[jobs]
        wide = samples & ((top_k == 0) | (top_k > LONGEST_SHORTLIST))  # these need the whole vocabulary
        self.streams = np.unique(noise.stream_of[jobs[samples]])
        self.any_beams = bool((rules.beams[jobs] > 1).any())
        self.offers = max(int(rules.wants[jobs].max()), 4)  # some to spare, for ties
        self.shortlist = max(self.offers, int(top_k[samples & ~wide].max(initial=0)) + TIES)
        parts = [(np.flatnonzero(~samples), False), (np.flatnonzero(samples & ~wide), False)]
        parts += [(part, True) for part in np.array_split(np.flatnonzero(wide), wide.sum() * 4 // self.at_once + 1)]
        self.panels = [Panel(self, tips, jobs[tips], rows[tips], whole) for tips, whole in parts if len(tips)]

    def _watched(self, jobs: np.ndarray) -> np.ndarray:
        """[rows, watched], sorted and with repeats: twice each token, plus 1 if it is not from the row's text."""
        rules, forest = self.rules, self.forest
        tables = (rules.eos, rules.suppressed, rules.forced_bos, rules.forced_eos)
        special = np.unique(np.concatenate([[0], *(table[jobs].ravel() for table in tables)]))
        parts = [np.tile(2 * special[special != NO_TOKEN].astype(np.int32) + 1, (len(forest), 1))]
        if (rules.penalty[jobs] != 1).any() or rules.ngram[jobs].any():
            for tokens, rows in ((forest.distinct, forest.tree_of), (forest.written, slice(None))):
                parts.append(np.where((tokens == NO_TOKEN) | (tokens >= rules.vocabulary), 1, 2 * tokens)[rows])
        return np.sort(np.hstack(parts), axis=1)

    def columns(self, rows: np.ndarray, pairs: Pairs) -> np.ndarray:
        """[2, pairs]: each place, and where its token first stands among those that its row watches."""
        (places, tokens), (count, width) = pairs, self.watched.shape
        if not len(places):
            return np.zeros((2, 0), int)
        keys = (np.arange(count)[:, None] << 32 | self.watched).ravel()
        return np.array([places, keys.searchsorted(rows[places] << 32 | 2 * tokens) % width])

    def start(self, logits: Tensor) -> None:
        """Queue all work on the device. `logits` is [rows, vocabulary]."""
        logits, watched = logits.to(self.device), self.sent_watched(self.device)
        noise = self.noise.draw(self.streams, logits.shape[1])
        if not all(panel.whole for panel in self.panels):
            parts = zip(logits.split(self.at_once), watched.split(self.at_once), strict=True)
            found = [_candidates(*part, self.shortlist, self.any_beams) for part in parts]
            shortlists = [torch.cat(each, dim=-2) for each in zip(*found, strict=True)]
        picks = []
        for panel in self.panels:
            rows = panel.rows(self.device)
            if panel.whole:
                tokens, scores = _candidates(logits[rows], watched[rows], None, False)
                scores = scores[0]
            else:
                tokens = shortlists[0].index_select(0, rows)
                scores = shortlists[1].flatten(0, 1).index_select(0, panel.score_rows(self.device))
            picks.append(panel.pick(tokens, scores, watched, noise))
        self._shapes = [pick.shape for pick in picks]
        self._picks = torch.cat([pick.flatten() for pick in picks])

    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        """The tokens on offer and their scores, both [tips, offers] and best first. This is the step's one download."""
        picks = self._picks.cpu().numpy()
        if np.isnan(picks).any():
            raise FloatingPointError("the model's scores are not numbers; load it with dtype='bfloat16' or 'float32'")
        tokens, scores = np.zeros((self.tips, self.offers), int), np.full((self.tips, self.offers), -np.inf, np.float32)
        for panel, shape in zip(self.panels, self._shapes, strict=True):
            part, picks = picks[: shape.numel()], picks[shape.numel() :]
            tokens[panel.tips, : shape[2]], scores[panel.tips, : shape[2]] = part.reshape(shape)
        return tokens, scores


def _candidates(logits: Tensor, watched: Tensor, count: int | None, normalised: bool) -> tuple[Tensor, Tensor]:
    """Each row's watched tokens and then its `count` best others, or all others.

    Gives the tokens [rows, candidates], and [1 or 2, rows, candidates]: their logits, and log-probabilities if
    `normalised`. A token that stands there twice scores only the first time.
    """
    table = logits.log_softmax(1, dtype=torch.float32) if normalised else logits.to(torch.float32, copy=True)
    tokens = watched >> 1
    own = table.gather(1, tokens)
    own[:, 1:].masked_fill_(tokens[:, 1:] == tokens[:, :-1], -torch.inf)
    table.scatter_(1, tokens, -torch.inf)
    others, ids = _top(table, count)
    tokens, scores = torch.cat([tokens, ids], 1), torch.cat([own, others], 1)
    if not normalised:
        return tokens, scores[None]
    return tokens, torch.stack(
        [logits.gather(1, tokens).float().masked_fill_(scores == -torch.inf, -torch.inf), scores]
    )


def _top(table: Tensor, count: int | None) -> tuple[Tensor, Tensor]:
    """As `topk` in any order, with one pass over the table: the best lie in the blocks whose own best are best."""
    rows, size = table.shape
    if count is None or count >= size:
        return table, torch.arange(size, device=table.device).expand(rows, -1)
    if size < 4 * count * BLOCK:
        return table.topk(count, sorted=False)
    blocks, within = size // BLOCK, torch.arange(BLOCK, device=table.device) * (size // BLOCK)
    best = table[:, : blocks * BLOCK].unflatten(1, (BLOCK, blocks)).amax(1).topk(count, sorted=False)[1]
    rest = torch.arange(blocks * BLOCK, size, device=table.device).expand(rows, -1)
    ids = torch.cat([(best[:, :, None] + within).flatten(1), rest], 1)
    scores, places = table.gather(1, ids).topk(count, sorted=False)
    return scores, ids.gather(1, places)


class Panel:
    """Tips that choose in the same way, each with parameters of its own."""

    def __init__(self, choice: Choice, tips: np.ndarray, jobs: np.ndarray, rows: np.ndarray, whole: bool) -> None:
        rules, forest, add = choice.rules, choice.forest, choice.parcel.add
        self.tips, self.whole, self.samples, self.offers = tips, whole, rules.samples[jobs[0]], choice.offers
        self.rows, self.score_rows = add(rows), add(rows + len(forest) * (rules.beams[jobs] > 1))
        self.penalty = add(rules.penalty[jobs, None]) if (rules.penalty[jobs] != 1).any() else None
        edits = [choice.columns(rows, find(forest, jobs, rows)) for find in (rules.banned, rules.forced)]
        self.banned, self.forced = (add(edit) if edit.size else None for edit in edits)
        if self.samples:
            top_k = np.where(rules.top_k[jobs] > 0, np.minimum(rules.top_k[jobs], rules.vocabulary), rules.vocabulary)
            self.temperature, self.kth = add(rules.temperature[jobs, None]), add(top_k[:, None] - 1)
            self.tail = add(1 - rules.top_p[jobs, None]) if (rules.top_p[jobs] < 1).any() else None
            self.min_p = add(rules.min_p[jobs, None]) if rules.min_p[jobs].any() else None
            self.ranked = int(top_k.max()) + TIES if self.tail or top_k.min() < rules.vocabulary else 0
            self.noise_rows = add(choice.streams.searchsorted(choice.noise.stream_of[jobs, None]))

    def pick(self, tokens: Tensor, scores: Tensor, watched: Tensor, noise: Tensor) -> Tensor:
        """[2, tips, offers]: tokens, whose ids are exact as floats up to 2**24, and scores."""
        device = scores.device
        if self.penalty:
            own = scores[:, : watched.shape[1]]
            penalty = torch.where((watched & 1).bool().index_select(0, self.rows(device)), 1.0, self.penalty(device))
            own.copy_(torch.where(own < 0, own * penalty, own / penalty))
        if self.banned:
            places, columns = self.banned(device)
            scores.view(-1).index_fill_(0, places * scores.shape[1] + columns, -torch.inf)
        if self.forced:
            places, columns = self.forced(device)
            scores.index_fill_(0, places, -torch.inf).view(-1).index_fill_(0, places * scores.shape[1] + columns, 0)
        if self.samples:
            tokens, scores = self._warp(tokens, scores)
            scores, best = (scores.softmax(1) / noise[self.noise_rows(device), tokens]).max(1, keepdim=True)
        else:
            scores, best = scores.topk(min(self.offers, scores.shape[1]))
        return torch.stack([tokens.gather(1, best).float(), scores])

    def _warp(self, tokens: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        device = scores.device
        scores = scores / self.temperature(device)
        if self.ranked:
            scores, order = scores.topk(min(self.ranked, scores.shape[1]))
            tokens = tokens.gather(1, order)
            scores.masked_fill_(scores < scores.gather(1, self.kth(device)), -torch.inf)
        if self.tail:
            unlikely = scores.flip(1).softmax(1).cumsum(1).flip(1) <= self.tail(device)
            scores[:, 1:].masked_fill_(unlikely[:, 1:], -torch.inf)
        if self.min_p:
            odds = scores.softmax(1)
            scores.masked_fill_(odds < self.min_p(device) * odds.amax(1, keepdim=True), -torch.inf)
        return tokens, scores
