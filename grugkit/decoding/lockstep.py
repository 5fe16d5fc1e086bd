"""The decode loop: all searches take a step, then the model computes each distinct new prefix once."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..serving.checkpoint import as_ids
from ..serving.jobs import Job, stop_criteria
from .choice import Ask, Chooser, Rule
from .packed import PackedDecoder, can_pack
from .rows import DecoderRows, Seq2SeqRows
from .searches import BeamSearch, Ending, Search, SinglePath, Step
from .tree import Node, Tree


@torch.no_grad()
def decode(model: Any, tokenizer: Any, jobs: Sequence[Job], work: Any) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The number and the new tokens of each job as it ends."""
    prompts = list(dict.fromkeys(job.prompt.ids for job in jobs))
    runner, starts = _runner(model, prompts, jobs)
    tree = Tree(len(prompts))
    place = {prompt: index for index, prompt in enumerate(prompts)}
    rules = [Rule.of(job.keywords) for job in jobs]
    searches = {
        index: _search(job, tree.roots[place[job.prompt.ids]], starts[place[job.prompt.ids]], tokenizer)
        for index, job in enumerate(jobs)
    }
    logits = runner.start(prompts)
    chooser = Chooser(starts, logits.shape[1], model.device)
    while True:
        asks: dict[Rule, dict[Ask, int]] = defaultdict(dict)
        for index, search in searches.items():
            group = asks[rules[index]]
            for ask in _asks(search, jobs[index]):
                group[ask] = max(search.wants, group.get(ask, 0))
        offers = chooser.offers(logits, asks)
        del logits

        for index, search in list(searches.items()):
            offered = offers[rules[index]]
            search.advance([offered[ask] for ask in _asks(search, jobs[index])], tree)
            if not search.tips:
                yield index, searches.pop(index).result
        if not searches:
            work.positions += runner.positions
            return

        level = tree.close_level()
        chooser.follow(level)
        logits = runner.step(level)


def _asks(search: Search, job: Job) -> list[Ask]:
    return [(tip.row, job.seed) for tip in search.tips]


def _runner(model: Any, prompts: list[tuple[int, ...]], jobs: Sequence[Job]) -> tuple[Any, list[tuple[int, ...]]]:
    """The cheapest runner that suits the model, and what each prompt's decoder sequence begins with."""
    if model.config.is_encoder_decoder:
        config = model.generation_config
        start = (as_ids(config.decoder_start_token_id) + as_ids(config.bos_token_id))[0]
        return Seq2SeqRows(model, start), [(start,)] * len(prompts)
    longest = max(len(job.prompt.ids) + job.keywords["max_new_tokens"] for job in jobs)
    return PackedDecoder(model) if can_pack(model, longest) else DecoderRows(model), prompts


def _search(job: Job, root: Node, start: tuple[int, ...], tokenizer: Any) -> Search:
    keywords = job.keywords
    criteria = stop_criteria(job, tokenizer)
    ending = Ending(
        keywords["max_new_tokens"],
        frozenset(as_ids(keywords.get("eos_token_id"))),
        _stop_test(criteria, start) if criteria else None,
    )
    if keywords["num_beams"] == 1:
        return SinglePath(root, ending)
    return BeamSearch(root, ending, keywords["num_beams"], keywords["length_penalty"], keywords["early_stopping"])


def _stop_test(criteria: Any, start: tuple[int, ...]) -> Callable[[list[Step]], list[bool]]:
    span = criteria.maximum_token_len

    def test(steps: list[Step]) -> list[bool]:
        tails = [(*start[-span:], *node.tokens(last=span), token) for node, token in steps]
        return criteria(torch.tensor(tails), None).tolist()

    return test
