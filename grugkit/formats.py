"""Reading what grugkit stored, with all migrations from earlier releases."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .common.fingerprints import fingerprint
from .profiles.profile import DEFAULT, PLAIN_REPLY, Profile

if TYPE_CHECKING:
    from .backends.backend import Backend, Task
    from .tuning.store import Store

CONFIG_NAME = "handler_config.json"
RECORD_NAME = "tuning.json"
CONFIG_VERSION = 2


def read_config(path: str | os.PathLike) -> dict[str, Any]:
    """A handler config with a valid profile, from its file or its folder."""
    config, _ = _read_config(Path(path) / CONFIG_NAME if Path(path).is_dir() else Path(path))
    return config


def read_record(folder: Path) -> dict[str, Any]:
    """The evidence of the export in this folder, its model, and the digests of its files. Empty if it has none."""
    if (folder / CONFIG_NAME).is_file():
        _, record = _read_config(folder / CONFIG_NAME)
        if record is not None:
            return record
    return read_record_file(folder)


def read_record_file(folder: Path) -> dict[str, Any]:
    """Read tuning.json. Gives {} if there is none, or if grugkit did not write the file of that name."""
    try:
        record = json.loads((folder / RECORD_NAME).read_bytes())
    except (OSError, ValueError):
        return {}
    is_an_exports = isinstance(record, dict) and record.keys() >= {"evidence", "model", "files", "config_digest"}
    return record if is_an_exports else {}


def _read_config(file: Path) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The config, and the record if that is in the same file."""
    try:
        config = json.loads(file.read_bytes())
        version = config["format_version"]
        if not isinstance(version, int) or version > CONFIG_VERSION:
            raise ValueError(f"it has format version {version!r}, and this code reads up to {CONFIG_VERSION}")
        Profile.from_dict(config["profile"])
        return _from_format_1(config) if version == 1 else (config, None)
    except KeyError as error:
        cause = f"it has no {error}"
    except (ValueError, TypeError, RecursionError) as error:
        cause = str(error)
    raise ValueError(
        f"cannot use {file} as a handler config: {cause}. Fix it, export it again, or upgrade grugkit if it is newer."
    )


def _from_format_1(stored: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a config of format 1 into a config and a record. Only its own handler.py reads its `facts`."""
    model = {"name": None, **stored.get("model", {})}
    config: dict[str, Any] = {"format_version": CONFIG_VERSION, "profile": dict(stored["profile"]), "model": model}
    config |= {name: stored[name] for name in ("original", "target") if name in stored}
    if stored["profile"].get("think_tags"):  # its clients get the reasoning and the answer as one text
        config["profile"].setdefault("reply", dict(PLAIN_REPLY))
    record = {"model": model, "files": stored.get("files", {}), "config_digest": None}
    if "evidence" in stored:
        record["evidence"] = dict(stored["evidence"])
        digest = record["evidence"].pop("digest", None)
        served = [stored["profile"], stored.get("facts", stored.get("plain")), stored.get("original")]
        if digest == fingerprint(served) or not (digest or edited_values(config, record)):
            record["config_digest"] = fingerprint(config)
    return config, record


def was_edited(config: Mapping[str, Any], record: Mapping[str, Any]) -> bool:
    """Whether the config differs from the one that the export wrote, or no export wrote it."""
    return record.get("config_digest") != fingerprint(config)


def edited_values(config: Mapping[str, Any], record: Mapping[str, Any]) -> list[str]:
    """How a config's profile departs from the setting that the evidence is for."""
    profile = {**config["profile"], **config["profile"].get("defaults", {})}
    edits = []
    for name, measured in record["evidence"].get("setting", {}).items():
        if name not in ("run", "shots", "template", "calibrate") and profile.get(name, measured) != measured:
            edits.append(f"{name} is {profile[name]!r}, and {measured!r} was measured")
    return edits


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Migrate a run's record to what this release writes. A field with a default may still be absent."""
    stored["description"].pop("facts", None)  # they were for a config of format 1
    columns = stored["rows"]
    stored["rows"] = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    for rows in (stored["rows"], *(result["rows"] for result in stored.get("served", {}).values())):
        for row in rows:
            row.setdefault("prompt_tokens", None)
            row.setdefault("cost", row["new_tokens"] * stored["settings"][row["setting"]]["num_beams"])
    if "metric_notes" not in stored:
        names = "|".join(re.escape(metric["name"]) for metric in stored["scales"])
        on_a_metric = re.compile(rf"^({names})(:| found no| compares)|(which|so) ({names}) scores|^Scored again")
        stored["metric_notes"] = [note for note in stored["notes"] if on_a_metric.search(note)]
        stored["notes"] = [note for note in stored["notes"] if not on_a_metric.search(note)]
    if "ties_by" not in stored:
        _add_the_tune_record(stored)
        _count_the_prompt_in_the_cost(stored)
    return stored


def _add_the_tune_record(record: dict[str, Any]) -> None:
    if record.get("stages"):
        no_model = {"the nearest tuning example's answer": record["floor"]} if record["floor"] else {}
        record["tuned"] = {"stages": record["stages"], "no_model": no_model}


def _count_the_prompt_in_the_cost(record: dict[str, Any]) -> None:
    """Add the prompt to a cost that was decoded tokens. Ties and requirements keep the old cost, and so the winner."""
    metrics = [metric["name"] for metric in record["scales"]]
    from_servers = [row for result in record.get("served", {}).values() for row in result["rows"]]
    for row in (*record["rows"], *from_servers, *record.get("floor", ())):
        row.setdefault("decoded_tokens", row["cost"])
        if "cost" not in metrics:
            row["cost"] += row["prompt_tokens"] or 0
    record["ties_by"] = ["cost" if record.get("stages") else "decoded_tokens"]
    require = record["options"].get("require") or {}
    if "cost" in require:
        require["decoded_tokens"] = require.pop("cost")


def as_in_keys(profile: Profile) -> dict[str, Any]:
    """The profile as store keys hold it: with every field of the first release, at that release's default."""
    later = ("shots", "chat_options", "thinking_message", "quantize", "nearest_shots", "pool", "choices")
    fields = {name: value for name, value in vars(DEFAULT).items() if name not in later}
    return fields | {"shorten": "end", "reply": PLAIN_REPLY} | profile.to_dict()


def under_earlier_keys(backend: "Backend", store: "Store", keys: Mapping["Task", str]) -> dict[str, Any]:
    """Generations that were stored when a stop string also ended reasoning, by today's keys.

    Not one that stopped before its answer, or whose beams may have.
    """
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


def earlier_probe_answers(answer: list[str]) -> list[list[str]]:
    """How a store without a table of probes may know a server that gives this answer to the probe."""
    return [[], [" ".join(text.split()) for text in answer]]
