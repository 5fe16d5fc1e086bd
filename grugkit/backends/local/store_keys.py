"""A job as store keys hold it. The names here must not change, or stored generations would not be found."""

import json
from typing import Any

from ...profiles.parameters import OFF
from ...serving.handler import Job
from ...serving.handler_features.speedups import LOOKUP


def as_stored(job: Job) -> tuple[Any, ...]:
    values = {name: value for name, value in job.setting.items() if value is not None and value != OFF.get(name)}
    if "json_schema" in values:  # as text, it keeps its order
        values["json_schema"] = json.dumps(values["json_schema"])
    if LOOKUP in values:
        values["lookup"] = values.pop(LOOKUP)
    if job.prefix_length:
        values["opening"] = job.prefix_length
    if values.get("choices") and job.setting["num_beams"] > 1:
        values["length_penalty"] = "by likelihood"
    if job.reasoning:
        values |= _on_reasoning(job, values.pop("thinking_budget", None))
    return job.prompt.ids, values, job.seed


def _on_reasoning(job: Job, budget: int | None) -> dict[str, Any]:
    reasoning = job.reasoning
    tags = {"tags": reasoning.tags, "opened": reasoning.opened}
    values = {}
    if reasoning.stops:
        values["answer_stop"] = {"stops": reasoning.stops, **tags}
    is_constrained = job.setting.get("json_schema") is not None or job.setting.get("choices")
    if is_constrained or budget is not None:
        values["reasoning"] = {**tags, "budget": budget, "message": "" if budget is None else reasoning.message}
        if is_constrained and reasoning.gap:
            values["reasoning"]["gap"] = reasoning.gap
    return values
