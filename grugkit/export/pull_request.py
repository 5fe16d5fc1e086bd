"""TUNING.md: the text for the pull request that brings an export into a model's repository."""

import json
import math
import re
from typing import Any

from .. import __version__
from ..backends.description import Identity
from ..common.messages import count
from ..evidence.paired_scores import paired_scores
from ..evidence.parts import breakdown
from ..evidence.rows import BASELINE
from ..evidence.run import Run
from ..evidence.verdict import Verdict
from ..profiles.profile import DEFAULT, Profile
from ..serving.facts import valid_request
from ..serving.parameters import LIBRARY, OFF

CLIENTS = """
A request's parameters override these defaults, and some clients send their own unasked. LangChain's would replace the
tuned setting, so switch them off:

    llm = HuggingFaceEndpoint(endpoint_url=URL)
    llm = llm.bind(do_sample=None, temperature=None, top_p=None, typical_p=None, max_new_tokens=None)

To hold a value whatever clients send, repeat it under `locked` in the `profile` of handler_config.json, as in
`"locked": LOCKED`."""
SENT_UNASKED = ("do_sample", "temperature", "top_p", "typical_p", "max_new_tokens")
NAME = "TUNING.md"
MOST_PARTS = 50  # rows of the table of labels or fields
WHY = {"verdict": "These defaults follow from that verdict.", "user override": "These defaults were picked by hand."}


def tuning_text(run: Run, judged: int, verdict: Verdict, model: Identity, config: dict[str, Any]) -> str:
    """`run` is the one that decided, and describes what is served today. `verdict` is on its setting `judged`.

    The text holds nothing that only one of the examples has.
    """
    evidence = config["evidence"]
    defaults = config["profile"]["defaults"]
    before = _served(run.identity, run.resolver.profile.with_usual_reply(), evidence["baseline"])
    after = _served(model, Profile.from_dict(config["profile"]), evidence["setting"])
    set_the_length = bool(run.tuned and run.tuned.set_the_length)
    lines = ["# Tuned generation defaults", "", "| parameter | before | after | |", "| --- | --- | --- | --- |"]
    for name in before | after:
        cells = [_cell(name, before), _cell(name, after)]
        if name == "max_new_tokens" and set_the_length:
            cells[0] = f"not set, so {LIBRARY[name]}"
        mark = "changed" if cells[0] != cells[1] else ""
        if mark or name in evidence["baseline"] | evidence["setting"]:
            lines.append(_row(name, *cells, mark))

    why = WHY[evidence["chosen_by"]]
    if evidence["exported"] == "baseline":
        why += " They are the baseline" + ("." if set_the_length else ", so nothing changes.")
    elif evidence["verdict"]["on"] != evidence["setting"]:
        why += " They have no verdict of their own: the one below is on the sweep's winner."
    if set_the_length:
        why += f" The baseline was measured with max_new_tokens={before['max_new_tokens']}, so as not to cut it off."
    lines += ["", "## Evidence", "", *_verdict(verdict), "", why, *_parts(run, judged, verdict)]
    metric_text = f"{run.metrics[0].label} {run.metrics[0].signature}".strip()
    data = evidence["data"]
    versions = evidence["versions"]
    lines += [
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
        _request(run, config["profile"]),
        "```",
        CLIENTS.replace("LOCKED", json.dumps({name: defaults.get(name, OFF[name]) for name in SENT_UNASKED})),
    ]
    return "\n".join(lines) + "\n"


def _verdict(verdict: Verdict) -> list[str]:
    lines = [f"**{verdict.headline}:** {_as_text(verdict.advice)}"]
    if verdict.lines:
        lines += ["", _row("", "", _as_text(verdict.metric)), "| --- | --- | --- |"]
    return lines + [_row(line.label, _as_text(line.text), line.score_text) for line in verdict.lines]


def _parts(run: Run, judged: int, verdict: Verdict) -> list[str]:
    if not run.tuned or not verdict.units:
        return []
    paired = paired_scores(run, judged, BASELINE, run.verdict_split)
    found = breakdown(run.tuned, paired, judged, run.metrics[0], private=False)
    if not found.parts:
        return []
    measure = {"label": "recall", "field": "right"}.get(found.kind, _as_text(verdict.metric))
    header = _row(found.kind, "examples", measure, "the baseline's")
    lines = ["", f"### By {found.kind}", "", header, "| --- | --- | --- | --- |"]
    for part in found.parts[:MOST_PARTS]:
        scores = ["" if math.isnan(score) else f"{score:.3f}" for score in (part.score, part.baseline_score)]
        if part.name in found.never_written:
            scores[0] += ", never written"
        lines.append(_row(_as_text(part.name), f"{part.examples:,}", *scores))
    if len(found.parts) > MOST_PARTS:
        lines += ["", f"These are the {MOST_PARTS} lowest of {len(found.parts):,}."]
    return lines


def _request(run: Run, profile: dict[str, Any]) -> str:
    if run.input_columns and Profile.from_dict(profile).fields == ["input"]:
        return json.dumps({"inputs": "\n".join(f"{name}: ..." for name in run.input_columns)}, ensure_ascii=False)
    return valid_request(profile)


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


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
