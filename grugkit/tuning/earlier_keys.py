"""Generations that earlier releases stored under other keys, since a stop string then also ended reasoning."""

from collections.abc import Mapping
from typing import Any

from ..backends.backend import Backend, Task
from .store import Store


def under_earlier_keys(backend: Backend, store: Store, keys: Mapping[Task, str]) -> dict[str, Any]:
    """The records that still hold, by today's keys: not one that stopped before its answer, or whose beams may have."""
    profile = backend.profile
    if not (backend.builds_prompts and profile.stop and profile.think_tags):
        return {}
    without_tags = backend.with_profile(profile.replace(think_tags=(), defaults={}, locked={}))
    earlier = {}
    for task in keys:
        setting = task.setting
        if setting["num_beams"] == 1 and setting.get("thinking_budget") is None and not setting.get("json_schema"):
            earlier[task] = without_tags.key(task)
    stored = store.generations(earlier.values())
    records = {}
    for task, key in earlier.items():
        if key in stored:
            generation = backend.read(task, stored[key])
            if generation.text or generation.finish_reason == "length":
                records[keys[task]] = stored[key]
    return records
