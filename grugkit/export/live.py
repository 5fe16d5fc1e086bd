"""Requests through the live handler: real latency, and the request and reply pairs that an export can keep."""

import copy
import time
from collections.abc import Mapping
from typing import Any

import pandas as pd

from ..backends.protocol import ModelBackend, Task
from ..evidence.run import Run
from ..examples.splits import TUNING
from ..serving.parameters import Setting, overlay


def defaults_for(run: Run, setting: Setting) -> Setting:
    """`setting` over the old defaults. The inactive ones stay, for a client that asks for another way of decoding."""
    return run.with_shots(overlay(run.resolver.defaults, setting))


def _requests(run: Run, backend: ModelBackend, defaults: Setting, most: int, seed: int | None) -> list[dict[str, Any]]:
    return [backend.request(Task(example.columns, defaults, seed)) for example in run.examples_in(TUNING)[:most]]


def latency(run: Run, backend: ModelBackend, settings: Mapping[str, Setting], requests: int) -> pd.DataFrame:
    if requests < 1:
        raise ValueError(f"requests must be at least 1, got {requests!r}")
    handlers = {}
    bodies = {}
    for name, setting in settings.items():
        defaults = defaults_for(run, setting)
        handlers[name] = backend.serving(defaults)
        bodies[name] = _requests(run, backend, defaults, requests, seed=0)

    def time_each(index: int) -> dict[str, float]:
        """The settings take turns, which spreads any drift of the machine over both."""
        seconds = {}
        for name, handler in handlers.items():
            start = time.perf_counter()
            handler(copy.deepcopy(bodies[name][index]))  # a reply is text, so the device has finished
            seconds[name] = time.perf_counter() - start
        return seconds

    time_each(0)  # to warm up
    frame = pd.DataFrame([time_each(index) for index in range(len(bodies["baseline"]))])
    return pd.DataFrame(
        {
            "median_seconds": frame.median(),
            "mean_seconds": frame.mean(),
            "max_seconds": frame.max(),
            "requests": len(frame),
        }
    )


def recorded_pairs(run: Run, backend: ModelBackend, defaults: Setting, most: int) -> list[dict[str, Any]]:
    handler = backend.serving(defaults)
    bodies = _requests(run, backend, defaults, most, seed=0 if defaults["do_sample"] else None)
    return [{"request": body, "reply": handler(copy.deepcopy(body))} for body in bodies]
