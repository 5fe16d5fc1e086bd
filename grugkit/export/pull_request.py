"""TUNING.md: the text for the pull request that brings an export into a model's repository."""

import json
import re
from typing import Any

from .. import __version__
from ..backends.description import Identity
from ..common.messages import count
from ..evidence.run import Run
from ..profiles.profile import DEFAULT, Profile
from ..serving.facts import valid_request
from ..serving.parameters import OFF

CLIENTS = """
A request's parameters override these defaults, and some clients send their own unasked. LangChain's would replace the
tuned setting, so switch them off:

    llm = HuggingFaceEndpoint(endpoint_url=URL)
    llm = llm.bind(do_sample=None, temperature=None, top_p=None, typical_p=None, max_new_tokens=None)

To hold a value whatever clients send, repeat it under `locked` in the `profile` of handler_config.json, as in
`"locked": LOCKED`."""
SENT_UNASKED = ("do_sample", "temperature", "top_p", "typical_p", "max_new_tokens")
NAME = "TUNING.md"
WHY = {"verdict": "The verdict supports these defaults.", "user override": "These defaults were picked by hand."}


def tuning_text(run: Run, model: Identity, config: dict[str, Any]) -> str:
    """`run` is the one that decided, and describes what is served today. The text holds none of its examples."""
    evidence = config["evidence"]
    defaults = config["profile"]["defaults"]
    before = _served(run.identity, run.resolver.profile, evidence["baseline"])
    after = _served(model, Profile.from_dict(config["profile"]), evidence["setting"])
    lines = ["# Tuned generation defaults", "", "| parameter | before | after | |", "| --- | --- | --- | --- |"]
    for name in before | after:
        mark = ""
        if before.get(name) != after.get(name):
            mark = "changed"
        if mark or name in evidence["baseline"] | evidence["setting"]:
            lines.append(f"| {name} | {_cell(name, before)} | {_cell(name, after)} | {mark} |")

    verdict = evidence["verdict"]
    lines += ["", "## Evidence", "", WHY[evidence["chosen_by"]]]
    if evidence["exported"] == "baseline":
        lines[-1] += " They are the baseline, so nothing changes."
    elif verdict["on"] != evidence["setting"]:
        lines[-1] += " They have no verdict of their own: the one below is on the sweep's winner."
    metric_text = f"{run.metrics[0].label} {run.metrics[0].signature}".strip()
    data = evidence["data"]
    versions = evidence["versions"]
    lines += [
        "",
        _as_text(verdict["sentence"]),
        "",
        f"- Model: {_as_text(model.label)}",
        f"- Metric: {_as_text(metric_text)}",
        f"- Data: {count(data['examples'], 'example')}, with the fingerprint {data['fingerprint']}",
        f"- Settings tried: {evidence['sweep']['settings']:,}",
        f"- Measured with transformers {versions['transformers']} and torch {versions['torch']}",
        f"- Exported by grugkit {__version__}",
        "",
        "## A request",
        "",
        "```json",
        valid_request(config["profile"]),
        "```",
        CLIENTS.replace("LOCKED", json.dumps({name: defaults.get(name, OFF[name]) for name in SENT_UNASKED})),
    ]
    return "\n".join(lines) + "\n"


def _served(model: Identity, profile: Profile, setting: dict[str, Any]) -> dict[str, Any]:
    """All that two runs can differ in. Shots are the user's examples, so they are only counted."""
    fields = {name: getattr(DEFAULT, name) for name in vars(DEFAULT)} | profile.to_dict()
    del fields["defaults"]
    fields |= {"model": model.label, "precision": model.precision, "shots": len(profile.shots)}
    return json.loads(json.dumps(fields | setting, default=dict))


def _cell(name: str, setting: dict[str, Any]) -> str:
    if name not in setting:
        return "not used"
    return _as_text(json.dumps(setting[name], ensure_ascii=False))


def _as_text(text: str) -> str:
    """One line that Markdown shows as it is. An underscore inside a word has no meaning there."""
    return re.sub(r"[\\`*\[\]<>|~&$@#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.splitlines()))
