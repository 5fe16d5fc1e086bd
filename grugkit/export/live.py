"""Requests through the live handler: real latency, and the request and reply pairs that an export can keep."""

import copy
import time
from collections.abc import Mapping
from typing import Any

import pandas as pd

from ..backends.protocol import Backend, Task
from ..evidence.run import Run
from ..examples.splits import TUNING
from ..serving.parameters import Setting, overlay


def defaults_for(run: Run, setting: Setting) -> Setting:
    """`setting` over the old defaults. The dormant ones stay, for a client that asks for another way of decoding."""
    return run.filled(overlay(run.resolver.defaults, setting))


def _requests(run: Run, backend: Backend, defaults: Setting, most: int, seed: int | None) -> list[dict[str, Any]]:
    return [backend.request(Task(example.columns, defaults, seed)) for example in run.side(TUNING)[:most]]


def latency(run: Run, backend: Backend, settings: Mapping[str, Setting], requests: int) -> pd.DataFrame:
    if requests < 1:
        raise ValueError(f"requests must be at least 1, got {requests!r}")
    defaults = {name: defaults_for(run, setting) for name, setting in settings.items()}
    handlers = {name: backend.serving(each) for name, each in defaults.items()}
    bodies = {name: _requests(run, backend, each, requests, seed=0) for name, each in defaults.items()}
    times = []
    for index in [0, *range(len(bodies["baseline"]))]:  # the first warms up; taking turns spreads any drift over both
        seconds = {}
        for name, handler in handlers.items():
            start = time.perf_counter()
            handler(copy.deepcopy(bodies[name][index]))  # a reply is text, so the device has finished
            seconds[name] = time.perf_counter() - start
        times.append(seconds)
    frame = pd.DataFrame(times[1:])
    return pd.DataFrame(
        {
            "median_seconds": frame.median(),
            "mean_seconds": frame.mean(),
            "max_seconds": frame.max(),
            "requests": len(frame),
        }
    )


def recorded_pairs(run: Run, backend: Backend, defaults: Setting, most: int) -> list[dict[str, Any]]:
    handler = backend.serving(defaults)
    bodies = _requests(run, backend, defaults, most, seed=0 if defaults["do_sample"] else None)
    return [{"request": body, "reply": handler(copy.deepcopy(body))} for body in bodies]
