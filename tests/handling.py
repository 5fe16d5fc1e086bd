"""The handler with every part, in this process, and an export's."""

from pathlib import Path

import tiny

import grugkit as gk
from grugkit.backends.local.handlers import handler_for, resolver_for
from grugkit.backends.own_handler.endpoint import Endpoint


def handler(built, words, profile):
    """The code that a sweep runs, with the `resolver` that completes a sweep's settings."""
    made = handler_for(built, words, profile)
    made.resolver = resolver_for(built, profile)
    return made


def handler_of(model):
    return handler(model.model, model.tokenizer, model.profile)


def served(folder):
    return Endpoint(Path(folder).resolve() / "handler.py")


def exported(model, folder="out", rows=({"input": "Hi"},), **options):
    """The folder of an export of the model's own defaults."""
    baseline = {"metric": tiny.letters, "holdout": 0, "store": None, "progress": False}
    return gk.sweep(model, list(rows), [], **baseline).export(folder, **options).resolve()


def replies_with_shortcuts(built, are_on):
    """To requests that between them take every shortcut, if those are on and the model allows."""
    profile = gk.Profile(system="Be brief. " * 9, stop=["e"], defaults={"max_new_tokens": 6, "presence_penalty": 1})
    serve = handler(built, tiny.tokenizer(), profile)
    if not are_on:
        serve.facts["shortcuts_up_to"] = 0
    requests = [
        {"inputs": "Hi", "parameters": {"num_beams": 2}},
        {"inputs": ["a", "abab ab"], "parameters": {"no_repeat_ngram_size": 2}},
        {"inputs": "abab ab", "parameters": {"prompt_lookup_num_tokens": 3}},
    ]
    replies = [serve(request) for request in requests]
    assert all(passed for name, passed in vars(serve).items() if name.startswith("can_")), "a trial failed"
    return replies
