"""From logits to the tokens on offer, with transformers' own processors in `generate`'s order."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from ..serving.checkpoint import as_ids
from .searches import Offer
from .tree import Level

Ask = tuple[int, int | None]  # a row, and the seed that samples from it
TIES = 16  # top_k keeps every token that ties with the k-th, so a shortlist holds a few more


@dataclass(frozen=True)
class Rule:
    """The part of a setting that decides between tokens. Searches with equal rules share the work."""

    mode: str  # "greedy", "sample" or "beam"
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    min_new_tokens: int = 0
    eos: tuple[int, ...] = ()
    forced_bos: int | None = None
    forced_eos: tuple[int, ...] = ()
    forced_eos_at: int = 0
    suppressed: tuple[int, ...] = ()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Rule":
        mode = "sample" if keywords["do_sample"] else "beam" if keywords["num_beams"] > 1 else "greedy"
        names = ["repetition_penalty", "no_repeat_ngram_size", "min_new_tokens"]
        names += ["temperature", "top_k", "top_p", "min_p"] if mode == "sample" else []
        forced_eos = tuple(as_ids(keywords.get("forced_eos_token_id")))
        return cls(
            mode,
            eos=tuple(as_ids(keywords.get("eos_token_id"))),
            forced_bos=keywords.get("forced_bos_token_id"),
            forced_eos=forced_eos,
            forced_eos_at=keywords["max_new_tokens"] if forced_eos else 0,
            suppressed=tuple(keywords.get("suppress_tokens") or ()),
            **{name: keywords[name] for name in names if keywords.get(name) is not None},
        )

    def processors(self, start: int, device: torch.device) -> list[Any]:
        """What applies in every mode, for sequences whose new tokens begin at index `start`."""
        steps = []
        if self.repetition_penalty != 1:
            steps.append(hf.RepetitionPenaltyLogitsProcessor(self.repetition_penalty))
        if self.no_repeat_ngram_size:
            steps.append(hf.NoRepeatNGramLogitsProcessor(self.no_repeat_ngram_size))
        if self.min_new_tokens and self.eos:
            steps.append(hf.MinNewTokensLengthLogitsProcessor(start, self.min_new_tokens, list(self.eos), device))
        if self.forced_bos is not None:
            steps.append(hf.ForcedBOSTokenLogitsProcessor(self.forced_bos))
        if self.forced_eos:
            steps.append(hf.ForcedEOSTokenLogitsProcessor(start + self.forced_eos_at, list(self.forced_eos), device))
        if self.suppressed:
            steps.append(hf.SuppressTokensLogitsProcessor(self.suppressed, device))
        return steps

    def warpers(self) -> list[Any]:
        """What follows when sampling. None of these looks at token ids, so they can run on a shortlist."""
        steps = []
        if self.temperature != 1:
            steps.append(hf.TemperatureLogitsWarper(self.temperature))
        if self.top_k:
            steps.append(hf.TopKLogitsWarper(self.top_k))
        if self.top_p < 1:
            steps.append(hf.TopPLogitsWarper(self.top_p))
        if self.min_p:
            steps.append(hf.MinPLogitsWarper(self.min_p))
        return steps


class Noise:
    """The randomness of seeded `generate`, a stream per seed.

    `torch.multinomial` takes the argmax of probabilities over exponential noise. Drawing that noise once a step
    lets every setting with the same seed share it, and each still gets the token that it would get alone.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.streams: dict[int, torch.Generator] = {}

    def draw(self, seeds: Sequence[int], vocabulary: int) -> Tensor:
        noise = torch.empty(len(seeds), vocabulary, device=self.device)
        for row, seed in zip(noise, seeds, strict=True):
            if seed not in self.streams:
                self.streams[seed] = torch.Generator(self.device).manual_seed(seed)
            row.exponential_(generator=self.streams[seed])
        return noise


@functools.cache
def noise_matches_multinomial(device: torch.device) -> bool:
    """Whether this device's `torch.multinomial` works the way that `Noise` relies on."""
    if device.type == "meta":  # the workers will ask again, of their own devices
        return True
    probabilities = torch.full((1, 1000), 1e-3, device=device)
    noise, stream = Noise(device), torch.Generator(device).manual_seed(0)
    return all(
        (probabilities / noise.draw([0], 1000)).argmax() == torch.multinomial(probabilities, 1, generator=stream)
        for _ in range(4)
    )


class Chooser:
    """Scores the next tokens of a whole level on the device, and brings them to the host in one transfer."""

    def __init__(self, starts: Sequence[Sequence[int]], vocabulary: int, device: torch.device) -> None:
        self.device, self.start = device, max(map(len, starts))
        # Padding is the id just past the vocabulary, which both repetition controls pass over.
        padded = [[vocabulary] * (self.start - len(ids)) + list(ids) for ids in starts]
        self.history = torch.tensor(padded, device=device)  # [rows, length]
        self.noise = Noise(device)
        self.steps: dict[Rule, tuple[list[Any], list[Any]]] = {}

    def follow(self, level: Level) -> None:
        self.history = torch.cat([self.history[self._tensor(level.parents)], self._tensor(level.tokens)[:, None]], 1)

    def offers(self, logits: Tensor, asks: Mapping[Rule, Mapping[Ask, int]]) -> dict[Rule, dict[Ask, Offer]]:
        """For each rule and ask, as many tokens as the ask wants. `logits` is [rows, vocabulary]."""
        logits = logits.to(self.device, torch.float32)
        seeds = list({seed: None for group in asks.values() for _, seed in group if seed is not None})
        noise, noise_row = self.noise.draw(seeds, logits.shape[1]), {seed: row for row, seed in enumerate(seeds)}
        picks = []
        for rule, group in asks.items():
            if rule not in self.steps:
                self.steps[rule] = rule.processors(self.start, self.device), rule.warpers()
            scores = self._process(rule, logits, self._tensor([row for row, _ in group]))
            if rule.mode == "beam":
                scores, tokens = scores.topk(min(max(group.values()), scores.shape[1]))
            elif rule.mode == "sample":
                scores, tokens = self._sample(
                    rule, scores, noise, self._tensor([noise_row[s] for _, s in group if s is not None])
                )
            else:
                scores, tokens = scores.max(dim=1, keepdim=True)
            picks.append(torch.stack([tokens.float(), scores], dim=2))  # [asks, tokens, 2]; ids are exact to 2**24
        on_host = torch.cat([pick.flatten() for pick in picks]).cpu()
        if on_host.isnan().any():
            raise FloatingPointError("the model's scores are not numbers; load it with dtype='bfloat16' or 'float32'")
        parts = on_host.split([pick.numel() for pick in picks])
        return {
            rule: {
                ask: [(int(token), score) for token, score in offer]
                for ask, offer in zip(group, part.view(pick.shape).tolist(), strict=True)
            }
            for (rule, group), part, pick in zip(asks.items(), parts, picks, strict=True)
        }

    def _process(self, rule: Rule, logits: Tensor, rows: Tensor) -> Tensor:
        scores = logits.index_select(0, rows)
        if rule.mode == "beam":
            scores = scores.log_softmax(dim=1)
        history = self.history[rows]
        for processor in self.steps[rule][0]:
            scores = processor(history, scores)
        return scores

    def _sample(self, rule: Rule, scores: Tensor, noise: Tensor, noise_rows: Tensor) -> tuple[Tensor, Tensor]:
        if 0 < rule.top_k < scores.shape[1] - TIES:  # spares top_p a sort of the whole vocabulary
            scores, tokens = scores.topk(rule.top_k + TIES)
        else:
            tokens = torch.arange(scores.shape[1], device=self.device).expand_as(scores)
        for warper in self.steps[rule][1]:
            scores = warper(None, scores)
        odds, winners = (scores.softmax(dim=1) / noise[noise_rows[:, None], tokens]).max(dim=1, keepdim=True)
        return odds, tokens.gather(1, winners)

    def _tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values).to(self.device, non_blocking=self.device.type == "cuda")
