"""Requests through the live handler: real latency, and the request and reply pairs that an export can keep."""

import time
from collections.abc import Mapping
from typing import Any

import pandas as pd

from ..backends.backend import Backend, Task
from ..evidence.run import Run
from ..examples.splits import TUNING
from ..serving.handler import Setting
from ..serving.handler_features.lengths import overlay


def defaults_for(run: Run, setting: Setting) -> Setting:
    """`setting` over the old defaults. The inactive ones stay, for a client that asks for another decoding mode."""
    return run.with_shots(overlay(run.resolver.defaults, setting))


def latency(run: Run, backend: Backend, settings: Mapping[str, Setting], requests: int) -> pd.DataFrame:
    if requests < 1:
        raise ValueError(f"requests must be at least 1, got {requests!r}")
    defaults = {name: defaults_for(run, setting) for name, setting in settings.items()}
    handlers = {name: backend.serving(values) for name, values in defaults.items()}
    examples = run.examples_in(TUNING)[:requests]
    timings = []
    for example in [examples[0], *examples]:  # the first warms up
        seconds = {}
        for name, handler in handlers.items():  # taking turns spreads any drift of the machine over both
            start = time.perf_counter()
            handler(Task(example.columns, defaults[name], seed=0))  # a reply is text, so the device has finished
            seconds[name] = time.perf_counter() - start
        timings.append(seconds)
    table = pd.DataFrame(timings[1:]).agg(["median", "mean", "max"]).T
    return table.add_suffix("_seconds").assign(requests=len(examples))


def recorded_pairs(run: Run, backend: Backend, defaults: Setting, most: int) -> list[dict[str, Any]]:
    handler = backend.serving(defaults)
    seed = 0 if defaults["do_sample"] else None
    exchanges = [handler(Task(example.columns, defaults, seed)) for example in run.examples_in(TUNING)[:most]]
    return [{"request": request, "reply": reply} for request, reply in exchanges]
