"""One step's choice against transformers' own processors, on a vocabulary large enough for shortlists."""

import random

import numpy as np
import pytest
import torch
import transformers as hf

from grugkit.decoding import sampler as sampler_module
from grugkit.decoding.constraints import Constraints
from grugkit.decoding.noise import Noise
from grugkit.decoding.sampler import Sampler
from grugkit.decoding.sampling_params import SamplingParams
from grugkit.decoding.searches import GreedySearch
from grugkit.decoding.transfer import TransferBuffer
from grugkit.decoding.tree import Forest, Tree

VOCABULARY, EOS = 5003, 2


def random_keywords(rng):
    way = rng.choice([{}, {"num_beams": 3}, {"do_sample": True}, {"do_sample": True}])
    sampling = {"temperature": [0.4, 1.0, 3.0], "top_k": [0, 3, 50, 900], "top_p": [0.3, 0.9, 1.0], "min_p": [0.0, 0.2]}
    anyway = {"repetition_penalty": [1.0, 0.5, 1.7], "no_repeat_ngram_size": [0, 1, 2], "min_new_tokens": [0, 3]}
    axes = {**anyway, "suppress_tokens": [None, [5, 7]], **(sampling if "do_sample" in way else {})}
    return {
        "max_new_tokens": 9,
        "eos_token_id": [EOS],
        **way,
        **{name: rng.choice(values) for name, values in axes.items()},
    }


def processed(keywords, prompt, logits):
    steps = [hf.RepetitionPenaltyLogitsProcessor(keywords["repetition_penalty"])]
    steps += [hf.NoRepeatNGramLogitsProcessor(size) for size in [keywords["no_repeat_ngram_size"]] if size]
    steps += [hf.MinNewTokensLengthLogitsProcessor(len(prompt), keywords["min_new_tokens"], EOS)]
    steps += [hf.SuppressTokensLogitsProcessor(tokens) for tokens in [keywords["suppress_tokens"]] if tokens]
    if "do_sample" in keywords:
        steps += [
            hf.TemperatureLogitsWarper(keywords["temperature"]),
            hf.TopKLogitsWarper(keywords["top_k"] or VOCABULARY),
        ]
        steps += [hf.TopPLogitsWarper(keywords["top_p"]), hf.MinPLogitsWarper(keywords["min_p"])]
    scores = logits[None].log_softmax(1) if "num_beams" in keywords else logits[None]
    return hf.LogitsProcessorList(steps)(torch.tensor([prompt]), scores)[0]


def offers(prompts, keywords, rows, logits):
    rules, forest, jobs = (
        SamplingParams(keywords, [None] * len(keywords), VOCABULARY),
        Forest(),
        np.arange(len(keywords)),
    )
    noise = Noise([job % 5 if "do_sample" in each else None for job, each in enumerate(keywords)], logits.device)
    forest.add_trees([Tree(prompt, jobs[rows == row]) for row, prompt in enumerate(prompts)])
    for tree in forest.trees:
        noise.start(tree)
    free = Constraints(rules, {}).restrictions(forest, jobs, rows)
    choice = Sampler(rules, forest, jobs, rows, free, noise, TransferBuffer())
    choice.start(logits.clone())
    return rules, forest, choice.download()


@pytest.mark.parametrize("seed", range(3))
def test_every_tip_is_offered_what_its_own_processors_give(seed, monkeypatch):
    monkeypatch.setitem(sampler_module.SCORES_AT_ONCE, "cpu", 3 * VOCABULARY)
    rng, logits = random.Random(seed), 2 * torch.randn(5, VOCABULARY, generator=torch.Generator().manual_seed(seed))
    logits[:, :12] += 6  # the prompts' tokens and the special ones are the likely ones, so that the rules matter
    logits[0, -1] = 9  # past the last whole block
    prompts = [tuple(rng.choices(range(12), k=length)) for length in (1, 4, 9, 30, 1500)]
    keywords, rows = [random_keywords(rng) for _ in range(150)], np.array(rng.choices(range(5), k=150))
    *_, (tokens, scores) = offers(prompts, keywords, rows, logits)
    for job, (each, row) in enumerate(zip(keywords, rows, strict=True)):
        own = processed(each, prompts[row], logits[row])
        if "do_sample" in each:
            assert tokens[job, 0] == torch.multinomial(
                own.softmax(0), 1, generator=torch.Generator().manual_seed(job % 5)
            )
        else:
            assert tokens[job].tolist() == own.topk(6)[1].tolist()
            assert scores[job] == pytest.approx(own.topk(6)[0].numpy(), abs=1e-5)


def test_of_tokens_that_tie_greedy_decoding_takes_the_first():
    logits = torch.zeros(1, VOCABULARY, dtype=torch.bfloat16).index_fill_(1, torch.tensor([4000, 31, 700]), 3)
    rules, forest, found = offers([(1,)], [{"max_new_tokens": 1}], np.zeros(1, int), logits)
    path = GreedySearch(rules, 1)
    path.add(np.zeros(1, int), np.zeros(1, int))
    assert list(path.advance(forest, *found)) == [(0, (int(logits.argmax()),))] == [(0, (31,))]


def test_scores_that_are_not_numbers_are_refused():
    with pytest.raises(FloatingPointError, match="not finite"):
        offers([(1,)], [{"max_new_tokens": 1}], np.zeros(1, int), torch.full((1, VOCABULARY), torch.nan))
