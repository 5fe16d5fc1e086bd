"""What leaves the tree runs in batches, and each output is that of a `generate` call of its own."""

import pytest
import tiny
import torch
import transformers
from handling import handler
from oracle import TEXTS, make_jobs, run, tiny_server

import grugkit as gk
from grugkit.decoding.engine import run_generate

PROMPTS = [f"{text} and so on, as it goes" for text in ("a", "the cat", "Why is", "b c d e", "zz")]
LENGTH = {"max_new_tokens": 14}
BATCHED = [
    {"bad_words_ids": [[30], [72, 80]], "repetition_penalty": 1.3},
    {"bad_words_ids": [[30]], "num_beams": 3, "no_repeat_ngram_size": 2},
    {"sequence_bias": [[[40], 3.0]], "stop_strings": ["A", "e t"], "min_new_tokens": 3},
    {"temperature": 1.0, "typical_p": 0.6},
    {"temperature": 0.8, "eta_cutoff": 0.01, "no_repeat_ngram_size": 1},
    {"temperature": 1.2, "num_beams": 2, "do_sample": True, "length_penalty": 0.5},
    {"begin_suppress_tokens": [20, 21], "exponential_decay_length_penalty": [3, 1.5]},
    {"renormalize_logits": True, "num_beams": 2},
]


def checked(server, texts, change, **options):
    """The most inputs in one call of `generate`, and the work."""
    cases, jobs = make_jobs(server, texts, [LENGTH | change])
    expected = [
        tiny.generate(server.model, prompt.ids, seed, tokenizer=server.tokenizer, **setting)
        for prompt, setting, seed in cases
    ]
    widths = []
    with server.model.register_forward_hook(lambda _, given, output: widths.append(len(output.logits))):
        outputs, work = run(server, jobs, "auto", **options)
    assert outputs == expected
    assert work.generate == len(jobs)
    return max(widths) // change.get("num_beams", 1), work


@pytest.mark.parametrize("change", BATCHED, ids=lambda change: " ".join(change))
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_setting_that_leaves_the_tree_is_one_batch(kind, change):
    assert checked(tiny_server(kind), PROMPTS, change)[0] == len(PROMPTS)


@pytest.mark.parametrize(
    "change",
    [
        {"encoder_no_repeat_ngram_size": 2},
        {"bad_words_ids": [[tiny.BOS, tiny.BOS, 72, token] for token in range(8, 100)]},
        {"bad_words_ids": [[30]], "forced_eos_token_id": tiny.EOS, "no_repeat_ngram_size": 1},
    ],
)
def test_a_rule_that_would_read_the_padding_batches_only_equal_lengths(change):
    assert checked(tiny_server(), ["a", "b", "c", "de", "fg"], change)[0] == 3


def test_a_parameter_that_depends_on_the_batch_runs_alone():
    server = tiny_server()
    assert checked(server, PROMPTS, {"encoder_repetition_penalty": 1.5, "num_beams": 2})[0] == 1


@pytest.mark.parametrize("change", [{"choices": ["yes", "no", "not sure"]}, {"json_schema": {"type": "integer"}}])
def test_constrained_beams_are_one_batch(change):
    server = tiny_server()
    jobs = make_jobs(server, PROMPTS, [LENGTH | change | {"num_beams": 2}])[1]
    assert run(server, jobs, "auto")[0] == [run_generate(server.speedups, job) for job in jobs]


def test_remote_code_is_batched():
    class Remote(transformers.LlamaForCausalLM):
        pass

    server = tiny_server()
    server.model.__class__ = Remote
    widest, work = checked(server, PROMPTS, {"temperature": 1.0})
    assert widest == len(PROMPTS)
    assert "not one of transformers' own" in str(work.reasons)


def test_an_odd_key_of_the_generation_config_is_batched():
    built = tiny.model()
    built.generation_config.update(begin_suppress_tokens=[20], num_assistant_tokens=7)
    assert checked(handler(built, tiny.tokenizer(chat=None), gk.Profile()), PROMPTS, {})[0] == len(PROMPTS)


def test_a_batch_that_runs_out_of_memory_is_halved():
    def fail_when_wide(_, given):
        if len(given[0]) > 2:
            raise torch.OutOfMemoryError

    server = tiny_server()
    server.model.get_input_embeddings().register_forward_pre_hook(fail_when_wide)
    widest, work = checked(server, PROMPTS, BATCHED[3])
    assert (widest, work.retries) == (2, 1)


def test_max_rows_bounds_a_batch_and_sampling_leaves_torch_as_it_was():
    multinomial = torch.multinomial
    assert checked(tiny_server(), PROMPTS, BATCHED[3], max_rows=3)[0] == 3
    assert torch.multinomial is multinomial


def test_a_sweep_says_what_will_be_slow_before_it_generates(model, capsys):
    space = [{"temperature": [1.0], "typical_p": [0.5, 0.9]}, {"guidance_scale": [1.5]}]
    said = []
    model.model.register_forward_pre_hook(lambda *_: said.append(capsys.readouterr().err))
    gk.sweep(model, [{"input": text} for text in TEXTS], space, metric=tiny.letters, holdout=0, progress=False)
    assert "2 of 4 settings will run as batched generate calls" in said[0]
    assert "1 of 4 settings will run one example at a time" in said[0]
    assert "guidance_scale" in said[0]
