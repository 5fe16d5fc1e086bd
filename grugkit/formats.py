"""Reading what grugkit stored. All that earlier releases stored differently is brought up to date here."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .common.fingerprints import fingerprint
from .profiles.profile import DEFAULT, PLAIN_REPLY, Profile

CONFIG_NAME = "handler_config.json"
CONFIG_VERSION = 1


def read_config(path: str | os.PathLike) -> dict[str, Any]:
    """A handler config with a valid profile, from its file or its folder."""
    file = Path(path)
    if file.is_dir():
        file /= CONFIG_NAME
    try:
        config = json.loads(file.read_bytes())
        version = config["format_version"]
        if not isinstance(version, int) or version > CONFIG_VERSION:
            raise ValueError(f"it has format version {version!r}, and this code reads up to {CONFIG_VERSION}")
        Profile.from_dict(config["profile"])
        return upgraded(config)
    except KeyError as error:
        cause = f"it has no {error}"
    except (ValueError, TypeError, RecursionError) as error:
        cause = str(error)
    raise ValueError(
        f"cannot use {file} as a handler config: {cause}. Mend it, export it again, or upgrade grugkit if it is newer."
    )


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """A handler config or a run's record, as this release writes it. A field with a default may still be absent."""
    if "format_version" in stored:
        stored["model"] = {"name": None, **stored.get("model", {})}
        if "plain" in stored:
            stored["facts"] = stored.pop("plain")
        if "evidence" in stored and "digest" not in stored["evidence"]:
            stored["evidence"]["digest"] = None if edited_values(stored) else served_digest(stored)
        if stored["profile"].get("think_tags") and "reply" not in stored["profile"]:
            _keep_the_plain_reply(stored)
        return stored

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


def _keep_the_plain_reply(config: dict[str, Any]) -> None:
    """Its clients get the reasoning and the answer as one text. An export now always states such a model's reply."""
    is_as_measured = config.get("evidence", {}).get("digest") == served_digest(config)
    config["profile"]["reply"] = dict(PLAIN_REPLY)
    if is_as_measured:
        config["evidence"]["digest"] = served_digest(config)


def _add_the_tune_record(record: dict[str, Any]) -> None:
    if record.get("stages"):
        no_model = {"the nearest tuning example's answer": record["floor"]} if record["floor"] else {}
        record["tuned"] = {"stages": record["stages"], "no_model": no_model}


def _count_the_prompt_in_the_cost(record: dict[str, Any]) -> None:
    """The cost was the decoded tokens. The run keeps its winner, so its ties and its bound still go by those."""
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


def served_digest(config: Mapping[str, Any]) -> str:
    """Of the sections of a config that decide what is served. Its evidence holds it, which shows a later edit."""
    return fingerprint([config.get(name) for name in ("profile", "facts", "original")])


def edited_values(config: Mapping[str, Any]) -> list[str]:
    """How a config's profile departs from the setting that its evidence is for."""
    profile = {**config["profile"], **config["profile"].get("defaults", {})}
    edits = []
    for name, measured in config["evidence"].get("setting", {}).items():
        if name not in ("run", "shots", "template") and profile.get(name, measured) != measured:
            edits.append(f"{name} is {profile[name]!r}, and {measured!r} was measured")
    return edits


def as_in_keys(profile: Profile) -> dict[str, Any]:
    """The profile as a store knows a try by it: with every field of the first release, at that release's default."""
    later = ("shots", "chat_options", "thinking_message", "quantize", "nearest_shots", "pool", "choices")
    fields = {name: value for name, value in vars(DEFAULT).items() if name not in later}
    return fields | {"shorten": "end", "reply": PLAIN_REPLY} | profile.to_dict()
