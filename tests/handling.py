"""The handler with every feature, in this process, and an export's."""

import json
from pathlib import Path

import tiny

import grugkit as gk
from grugkit.backends.local.handlers import LoadedHandler, resolver_for
from grugkit.backends.own_handler.endpoint import Endpoint
from grugkit.serving.handler import build_prompt, make_job


def handler(built, words, profile, speedups=True):
    """The code that a sweep runs, with the `resolver` that completes a sweep's settings."""
    made = LoadedHandler(built, words, profile, speedups)
    made.resolver = resolver_for(built, profile)
    return made


def handler_of(model):
    return handler(model.model, model.tokenizer, model.profile)


def job_for(serve, given, setting=None, seed=None):
    setting = setting or serve.resolver.setting({})
    return make_job(serve.config, build_prompt(serve.tokenizer, serve.config, given, setting), setting, seed)


def features_of(folder):
    return {file.stem for file in Path(folder).glob("handler_features/*.py")}


def record_of(folder):
    return json.loads(Path(folder, "tuning.json").read_text())


def served(folder):
    return Endpoint(Path(folder).resolve() / "handler.py")


def exported(model, folder="out", rows=({"input": "Hi"},), **options):
    """The folder of an export of the model's own defaults."""
    baseline = {"metric": tiny.letters, "holdout": 0, "store": None, "progress": False}
    return gk.sweep(model, list(rows), [], **baseline).export(folder, **options).resolve()


def replies_with_speedups(built, are_on):
    """To requests that between them take every speed-up, if those are on and the model allows."""
    profile = gk.Profile(system="Be brief. " * 9, stop=["e"], defaults={"max_new_tokens": 6, "presence_penalty": 1})
    serve = handler(built, tiny.tokenizer(), profile, are_on)
    requests = [
        {"inputs": "Hi", "parameters": {"num_beams": 2}},
        {"inputs": ["a", "abab ab"], "parameters": {"no_repeat_ngram_size": 2}},
        {"inputs": "abab ab", "parameters": {"prompt_lookup_num_tokens": 3}},
    ]
    replies = [serve(request) for request in requests]
    if are_on:
        trials = vars(serve.speedups.prefix_cache) | vars(serve.speedups.batcher)
        assert all(passed for name, passed in trials.items() if name.startswith("can_")), "a trial failed"
    return replies
