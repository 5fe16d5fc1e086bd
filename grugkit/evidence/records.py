"""A run as the JSON data that a store keeps. The stored keys never change, and are translated only here."""

from dataclasses import asdict, replace
from typing import Any

from ..backends.description import Description, Identity, Original
from ..examples.sameness import Example
from ..formats import upgraded
from ..profiles.profile import DEFAULT, Profile
from ..profiles.resolver import Resolver
from .run import Run
from .run_parts import Notes, PromptData, RunOptions, ServerResult, Tries
from .scores import MetricSpec
from .tuned_run import TunedRun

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
OF_TUNE = {name: name for name in ("task", "public_names", "set_the_length", "stages", "unfinished", "proposed")}
OF_TUNE |= {"no_model": "no_model", "allowed_labels": "labels"}


def to_record(run: Run) -> dict[str, Any]:
    def stored(owner: Any, keys: dict[str, str]) -> dict[str, Any]:
        return {key: getattr(owner, name) for name, key in keys.items()}

    resolver = run.resolver
    return {
        **stored(run, OF_THE_RUN),
        **stored(run.notes, OF_NOTES),
        **stored(run.tries, OF_TRIES),
        **stored(run.prompts, OF_PROMPTS),
        "description": description_to_record(run.description),
        "options": asdict(run.options),
        "tuned": stored(run, OF_TUNE) if isinstance(run, TunedRun) else None,
        "served": {number: result._asdict() for number, result in run.server_results.items()},
        "resolver": {"configured": resolver.configured, "seq2seq": resolver.seq2seq, "baseline": resolver.baseline},
        "scales": [metric.to_dict() for metric in run.metrics],
        "cases": [{"example": e.columns, "key": e.key, "unit": e.group, "split": e.split} for e in run.examples],
        "rows": {name: [row.get(name) for row in run.rows] for name in run.generations.frame},
        "tried_before": list(run.tries.earlier.items()),
        "replays": list(run.replays.items()),
    }


def from_record(number: int, record: dict[str, Any]) -> Run:
    record = upgraded(record)

    def fields(keys: dict[str, str], source: dict[str, Any] = record) -> dict[str, Any]:
        return {name: source[key] for name, key in keys.items() if key in source}

    description = description_from_record(record["description"])
    run = Run(
        **fields(OF_THE_RUN),
        notes=Notes(**fields(OF_NOTES)),
        tries=Tries(dict(record["tried_before"]), **fields(OF_TRIES)),
        prompts=PromptData(**fields(OF_PROMPTS)),
        description=description,
        options=RunOptions(**record["options"]),
        resolver=Resolver(description.profile, **record["resolver"]),
        metrics=[MetricSpec(**metric) for metric in record["scales"]],
        examples=[Example(e["example"], e["key"], e["unit"], e["split"]) for e in record["cases"]],
        rows=record["rows"],
        replays=dict(record.get("replays", ())),
        server_results={int(key): ServerResult(**result) for key, result in record.get("served", {}).items()},
        number=number,
        finished=record.get("finished"),
    )
    if record.get("tuned"):
        return TunedRun.of(run, **fields(OF_TUNE, record["tuned"]))
    return run


def description_to_record(description: Description) -> dict[str, Any]:
    stored = asdict(replace(description, profile=DEFAULT))  # asdict cannot copy a profile's frozen dicts
    if stored["original"]:
        stored["original"]["facts"] = stored["original"].pop("call_metadata")
    return stored | {"profile": description.profile.for_handler()}


def description_from_record(stored: dict[str, Any]) -> Description:
    typed: dict[str, Any] = {"model": Identity(**stored["model"]), "profile": Profile.from_dict(stored["profile"])}
    if stored.get("original"):
        original = dict(stored["original"])
        original["call_metadata"] = original.pop("facts", {})
        typed["original"] = Original(**original)
    return Description(**stored | typed)
