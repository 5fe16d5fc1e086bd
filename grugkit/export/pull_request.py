"""TUNING.md: the text for the pull request that brings an export into a model's repository."""

import contextlib
import json
import math
import re
from typing import Any

from .. import __version__
from ..backends.description import Identity
from ..common.messages import count
from ..evidence.explaining import followed_by
from ..evidence.paired_scores import paired_scores
from ..evidence.parts import breakdown
from ..evidence.rows import BASELINE
from ..evidence.run import Run
from ..evidence.tuned_run import TunedRun
from ..evidence.verdict import Verdict
from ..examples.cells import transcript
from ..profiles.parameters import LIBRARY, OFF
from ..profiles.profile import DEFAULT, Profile
from ..serving import handler
from ..serving.handler_features.client_formats import example_request
from .for_profile import Served

NAME = "TUNING.md"
MOST_PARTS = 50  # rows of the table of labels or fields
WHY = {"verdict": "These defaults follow from that verdict.", "user override": "These defaults were picked by hand."}
FINDINGS = {
    "better": "the gain over the baseline is beyond luck.",
    "unclear": "no gain over the baseline is shown beyond luck.",
    "keep": "there is no gain over the baseline.",
    "unconfirmed": "nothing was held out, so part of any gain is luck.",
}


def tuning_text(
    run: Run, judged: int, verdict: Verdict, record: dict[str, Any], profile: Profile, served: Served | None
) -> str:
    """`run` is the one that decided, and describes what is served today. `verdict` is on its setting `judged`.

    `served` is None for a handler of the user's own. The text holds nothing that only one of the examples has.
    """
    evidence = record["evidence"]
    model = Identity(**record["model"])
    lines = ["# Tuned generation defaults", "", "## What changes", "", *_changes(run, model, profile, evidence)]
    if run.prompts.input_columns or profile.fields != run.resolver.profile.fields:
        lines += ["", "A request looks like this:", "", *_code(_request(run, profile), "json")]
    lines += ["", "## The prompt", "", *_prompt(profile, served)]

    why = WHY[evidence["chosen_by"]]
    if evidence["exported"] == "baseline":
        why += " They are the baseline."
    elif evidence["verdict"]["on"] != evidence["setting"]:
        why += " They have no verdict of their own: this one is on the sweep's winner."
    if isinstance(run, TunedRun) and run.set_the_length:
        length = evidence["baseline"]["max_new_tokens"]
        why += f" The baseline was measured with max_new_tokens={length}, so as not to cut it off."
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
    ]
    return "\n".join(lines) + "\n"


def _changes(run: Run, model: Identity, profile: Profile, evidence: dict[str, Any]) -> list[str]:
    before = _served(run.identity, run.resolver.profile.with_usual_reply(), evidence["baseline"])
    after = _served(model, profile, evidence["setting"])
    rows = []
    for name in before | after:
        old, new = _cell(name, before), _cell(name, after)
        if name == "max_new_tokens" and isinstance(run, TunedRun) and run.set_the_length:
            old = f"not set, so {LIBRARY[name]}"
        is_idle = name in OFF and before.get(name, OFF[name]) == after.get(name, OFF[name]) == OFF[name]
        if old != new and (not is_idle or name == "max_new_tokens"):
            rows.append(_row(name, old, new))
    if not rows:
        return ["Nothing: the prompt and the parameters stay as they are."]
    return [_row("parameter", "before", "after"), "| --- | --- | --- |", *rows]


def _prompt(profile: Profile, served: Served | None) -> list[str]:
    """The finished prompt, with placeholders for the input and the few-shot examples, which are the user's data."""
    if not served:
        return ["The original handler builds it, as before."]
    names = [f"example {number + 1}" for number in range(len(profile.shots))]
    names += [f"nearest example {number}" for number in range(profile.nearest_shots, 0, -1)]
    shots = [{field: f"{{{name}: {field}}}" for field in (*profile.fields, "reference")} for name in names]
    fields = {name: f"{{{name}}}" for name in profile.fields}
    messages = None if "text" in profile.accepts else [{"role": "user", "content": "{input}"}]
    input = handler.Input(fields, messages, shots=shots)
    if not handler.is_chat(served.config, input):
        return _code(handler.as_text(served.config, input))
    if served.tokenizer:
        with contextlib.suppress(ValueError):  # the chat template takes only other turns
            return _code(handler.render_prompt(served.tokenizer, served.config, input).text)
    turns = handler.as_messages(served.config, input)
    return ["The chat template renders these turns:", "", *_code(transcript(turns))]


def _code(text: str, language: str = "text") -> list[str]:
    """A block that nothing in the text can close."""
    fence = max(["``", *re.findall("`+", text)], key=len) + "`"
    return [fence + language, text, fence]


def _verdict(verdict: Verdict) -> list[str]:
    """The verdict as Markdown, without its advice, which is for whoever ran the sweep."""
    finding = FINDINGS[verdict.outcome]
    if verdict.required:
        finding = followed_by("the baseline breaks a requirement that these defaults meet.", finding)
    if verdict.above_floor is False:
        first = f"{verdict.floor_name} scores {verdict.floor:.3f}, and this setting {verdict.score:.3f}."
        finding = followed_by(first, finding)
    lines = [f"**{verdict.headline}:** {_as_text(finding)}"]
    if verdict.lines:
        lines += ["", _row("", "", _as_text(verdict.metric)), "| --- | --- | --- |"]
    return lines + [_row(line.label, _as_text(line.text), line.score_text) for line in verdict.lines]


def _parts(run: Run, judged: int, verdict: Verdict) -> list[str]:
    if not isinstance(run, TunedRun) or not verdict.units:
        return []
    paired = paired_scores(run, judged, BASELINE, run.verdict_split)
    found = breakdown(run, paired, judged, private=False)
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


def _request(run: Run, profile: Profile) -> str:
    if run.prompts.input_columns and profile.fields == ["input"]:
        return json.dumps(
            {"inputs": "\n".join(f"{name}: ..." for name in run.prompts.input_columns)}, ensure_ascii=False
        )
    return example_request(profile.to_dict())


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _served(model: Identity, profile: Profile, setting: dict[str, Any]) -> dict[str, Any]:
    """All that two runs can differ in. Shots are the user's examples, so they are only counted."""
    fields = {name: getattr(DEFAULT, name) for name in vars(DEFAULT)} | profile.to_dict()
    del fields["defaults"]
    fields["calibrate"] = False
    fields |= {"model": model.label, "precision": model.precision, "shots": len(profile.shots)}
    return json.loads(json.dumps(fields | setting, default=dict))


def _cell(name: str, setting: dict[str, Any]) -> str:
    if name not in setting:
        return "not used"
    return _as_text(json.dumps(setting[name], ensure_ascii=False))


def _as_text(text: str) -> str:
    """One line that Markdown shows as it is. An underscore inside a word has no meaning there."""
    return re.sub(r"[\\`*\[\]<>|~&$@#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.splitlines()))
