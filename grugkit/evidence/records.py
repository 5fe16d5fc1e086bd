"""A run as the JSON data that a store keeps. The stored keys never change, and are translated only here."""

from dataclasses import asdict
from typing import Any

from ..backends.description import Description
from ..examples.sameness import Example
from ..formats import upgraded
from ..profiles.resolver import Resolver
from .run import Run
from .run_parts import Notes, PromptData, RunOptions, ServerResult, Tries
from .scores import MetricSpec
from .tune_record import TuneRecord

# The fields that a record holds as they are, and their keys there.
OF_THE_RUN = {
    name: name for name in ("settings", "versions", "work", "names", "searched", "model_fingerprint", "ties_by")
}
OF_NOTES = {"general": "notes", "on_metrics": "metric_notes", "on_judges": "judge_notes", "on_settings": "remarks"}
OF_TRIES = {
    "method_switched": "switched",
    "metric_switched": "metric_switched",
    "under_other_metrics": "tries_under_other_metrics",
}
OF_PROMPTS = {name: name for name in ("calibrations", "first_index", "drew_pool", "input_columns")}
OF_PROMPTS |= {"few_shot": "worked", "samples": "sample_prompts"}


def to_record(run: Run) -> dict[str, Any]:
    def stored(owner: Any, keys: dict[str, str]) -> dict[str, Any]:
        return {key: getattr(owner, name) for name, key in keys.items()}

    resolver = run.resolver
    return {
        **stored(run, OF_THE_RUN),
        **stored(run.notes, OF_NOTES),
        **stored(run.tries, OF_TRIES),
        **stored(run.prompts, OF_PROMPTS),
        "description": run.description.to_record(),
        "options": asdict(run.options),
        "tuned": run.tuned and vars(run.tuned),
        "served": {number: result._asdict() for number, result in run.server_results.items()},
        "resolver": {"configured": resolver.configured, "seq2seq": resolver.seq2seq, "baseline": resolver.baseline},
        "scales": [metric.to_dict() for metric in run.metrics],
        "cases": [{"example": e.columns, "key": e.key, "unit": e.unit, "split": e.split} for e in run.examples],
        "rows": {name: [row.get(name) for row in run.rows] for name in run.generations.frame},
        "tried_before": list(run.tries.earlier.items()),
        "replays": list(run.replays.items()),
    }


def from_record(number: int, record: dict[str, Any]) -> Run:
    record = upgraded(record)

    def fields(keys: dict[str, str]) -> dict[str, Any]:
        return {name: record[key] for name, key in keys.items() if key in record}

    description = Description.from_record(record["description"])
    return Run(
        **fields(OF_THE_RUN),
        notes=Notes(**fields(OF_NOTES)),
        tries=Tries(dict(record["tried_before"]), **fields(OF_TRIES)),
        prompts=PromptData(**fields(OF_PROMPTS)),
        description=description,
        options=RunOptions(**record["options"]),
        tuned=record.get("tuned") and TuneRecord(**record["tuned"]),
        resolver=Resolver(description.profile, **record["resolver"]),
        metrics=[MetricSpec(**metric) for metric in record["scales"]],
        examples=[Example(e["example"], e["key"], e["unit"], e["split"]) for e in record["cases"]],
        rows=record["rows"],
        replays=dict(record.get("replays", ())),
        server_results={int(key): ServerResult(**result) for key, result in record.get("served", {}).items()},
        number=number,
        finished=record.get("finished"),
    )
