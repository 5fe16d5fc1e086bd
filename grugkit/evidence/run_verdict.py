"""A run's verdict: one of its settings against its baseline, with all that bears on it."""

import math
from collections.abc import Iterable
from dataclasses import replace

from ..common.messages import count
from ..examples.splits import SPLIT_NAMES
from ..space import RUN
from . import ranking
from .explaining import Wording, explained, followed_by, no_model_line
from .paired_scores import paired_scores
from .rows import BASELINE
from .run import Run
from .tune_verdict import TuneFindings
from .tuned_run import TunedRun
from .verdict import Design, Line, Verdict, measure

STAND_IN = "This holds for the stand-in only; sweep the real model before you change its handler."
CONFIRM = "To judge it, call results.rescore(model=model) or grugkit rescore --model, which generates only those."
FEW_EXAMPLES = 'For the next sweep on so few examples, verdict="simultaneous" finds real gains more often.'


def verdict_on(run: Run, number: int, private: bool = True) -> Verdict:
    """The verdict on the setting with this number. The figures come first, and the words are made from them.

    Without `private` it is fit for others to read, and quotes nothing that only one example has. Nor do its lines then
    say what to do next.
    """
    if run.awaits_confirming(number):
        return _before_confirming(run, number)
    paired = paired_scores(run, number, BASELINE, run.verdict_split)
    design = _design(run, is_rerun=paired.server is not None)
    verdict = measure(*paired.by_group(), run.metrics, design)
    findings = None
    if isinstance(run, TunedRun) and verdict.units:
        findings = TuneFindings.of(run, paired, number, design, private)
        verdict = findings.with_figures(verdict)
    judged = run.for_verdict(number)
    required = _is_required(run, number)
    broken = ""
    meets = None
    if run.requirements and verdict.units:
        broken = run.violations(ranking.summary_of(judged, number, run.verdict_split))
        meets = not broken

    no_winner = None
    notes = []
    if number == run.best and not required:
        no_winner = _why_none_qualifies(run) or ranking.why_all_tie(run)
    if no_winner:
        verdict = replace(verdict, outcome="keep", needed=None, advice=no_winner)
        if findings:
            verdict = verdict.with_lines(Line("model", run.label(number), verdict.score), no_model_line(verdict))
    elif number == BASELINE:
        outcome = "unconfirmed" if design.examples is None else "keep"
        verdict = replace(verdict, outcome=outcome, needed=None, interval=(0.0, 0.0), no_worse=True, meets=meets)
        verdict = _on_the_baseline(run, verdict, design)
    else:
        verdict = replace(verdict, tried_before=run.tries.earlier.get(number, 0), required=required, meets=meets)
        verdict = _on_a_tested_setting(run, number, verdict, design, findings.reservations() if findings else [])
        notes += _on_the_method(run, verdict)
        if private:
            verdict = verdict.with_lines(_on_the_prompt(run, number), _on_picked_rows(run, number))
            notes.append(_on_few_examples(run, verdict))

    if findings:
        verdict = findings.with_words(verdict)
    notes.append(_on_cut_off_outputs(judged, number))
    if paired.server:
        notes.append(f"Both ran on {paired.server}.")
    else:
        notes.append(on_batches(run, {number, BASELINE}, with_advice=private))
        notes.append(run.notes.on_settings.get(str(number), ""))
    if run.description.stand_in:
        notes.append(STAND_IN if private else "This holds for the stand-in only.")
    return verdict.with_lines(Line("require", _on_requirements(run, verdict, broken))).with_notes(*notes)


def supported(run: Run) -> int:
    """The number of the setting that the verdict says to serve."""
    verdict = verdict_on(run, run.best)
    if verdict.required or verdict.outcome in ("better", "unconfirmed"):
        return run.best
    return BASELINE


def _before_confirming(run: Run, number: int) -> Verdict:
    metric = run.metrics[0]
    no_winner = _why_none_qualifies(run) or ranking.why_all_tie(run)
    if no_winner:
        return Verdict("keep", metric.name, gain=math.nan, advice=no_winner)
    summary, baseline = ranking.summary_of(run, number), ranking.summary_of(run, BASELINE)
    advice = f"the winner has not run on the held-out examples. {CONFIRM} Until then, export keeps the baseline."
    verdict = Verdict("unclear", metric.name, gain=math.nan, advice=advice).with_lines(
        Line("winner", run.label(number), summary[metric.name]),
        Line("baseline", run.label(BASELINE), baseline[metric.name]),
        Line("scores", f"{metric.label} on the tuning examples, which chose the winner"),
    )
    if _is_required(run, number):
        return verdict.with_lines(Line("require", f"The baseline breaks {run.violations(baseline)}."))
    return verdict


def _design(run: Run, is_rerun: bool) -> Design:
    if run.simultaneous:
        return Design(examples="", critical_value=run.generations.critical_value)
    if run.options.holdout:
        return Design(examples="held-out")
    return Design(examples=None, is_rerun=is_rerun)


def _is_required(run: Run, number: int) -> bool:
    """Whether this is the winner, and meets requirements that the baseline breaks. It is then exported in any case."""
    if not run.requirements or number != run.best:
        return False
    return bool(ranking.summary_of(run, number)["meets"] and not ranking.summary_of(run, BASELINE)["meets"])


def _why_none_qualifies(run: Run) -> str | None:
    if not run.requirements or ranking.summary_of(run, run.best)["meets"]:
        return None
    nearest = ranking.summary_of(run, int(ranking.shortfall(run).idxmin()))
    return (
        "no setting meets the requirements, so export keeps the baseline. The nearest "
        f"({run.label(nearest['setting'])}) breaks {run.violations(nearest)}. Widen the space, or "
        "loosen the requirements."
    )


def _on_the_baseline(run: Run, verdict: Verdict, design: Design) -> Verdict:
    advice = "this is the baseline"
    if run.best == BASELINE and len(run.table) > 1:
        advice = "the baseline won on the tuning examples"
        if run.requirements:
            advice += " among the settings that meet the requirements"
    verdict = replace(verdict, advice=f"{advice}.")
    if not verdict.units:
        return verdict.with_lines(Line("baseline", run.label(BASELINE)))
    noun = f"{design.examples or ''} {run.group_noun}".strip()
    return verdict.with_lines(
        Line("baseline", run.label(BASELINE), verdict.score),
        no_model_line(verdict),
        Line("scores", f"{run.metrics[0].label} on {count(verdict.units, noun)}"),
    )


def _on_a_tested_setting(run: Run, number: int, verdict: Verdict, design: Design, reservations: list[str]) -> Verdict:
    verdict = explained(verdict, run.metrics[0], _wording(run, number, verdict, reservations), design)
    if not verdict.required:
        return verdict
    price = "at no measured cost"
    if verdict.gain < 0:
        price = f"at a cost of {-verdict.gain:.3f} {verdict.metric}"
    broken = run.violations(ranking.summary_of(run, BASELINE))
    first = f"the baseline breaks {broken}, so export writes the winner, {price}."
    return replace(verdict, advice=followed_by(first, verdict.advice))


def _on_the_prompt(run: Run, number: int) -> Line:
    """The line that shows the template, if `tune` wrote it."""
    template = run.settings[number].get("template")
    is_new = isinstance(run, TunedRun) and template != run.settings[BASELINE].get("template")
    return Line("prompt", repr(template) if is_new else "")


def _on_picked_rows(run: Run, number: int) -> Line:
    picked = run.rows_picked(run.settings[number])
    return Line("needs", f"{picked:,} of your examples in the export: with_examples=True" if picked else "")


def _wording(run: Run, number: int, verdict: Verdict, reservations: list[str]) -> Wording:
    role = "winner"
    export = f"export(folder, setting={run.variable_name}.best)"
    if_better = "export the winner."
    if number != run.best:
        role = "chosen"
        export = "export(folder, setting=...)"
        if_better = f"export it with {export}."
    if reservations:
        if_better = f"it beats the baseline, but {', and '.join(reservations)}."
    elif verdict.above_floor is False:
        if_better = "it only beats the baseline."
    baseline = run.label(BASELINE)
    wording = Wording(run.label(number), baseline, run.group_noun, (role, "baseline"))
    if not isinstance(run, TunedRun):  # whose labels name every change
        wording = wording._replace(differences=differences(run, number, BASELINE))
    if verdict.required or run.description.stand_in:
        return wording._replace(if_keep="")
    if_unclear = f"Export keeps the baseline; to ship this setting anyway, use {export}."
    return wording._replace(if_better=if_better, if_unclear=if_unclear)


def label_without_run(run: Run, number: int) -> str:
    return run.labels({name: value for name, value in run.settings[number].items() if name != RUN})


def differences(run: Run, tested: int, baseline: int) -> str:
    """Every changed value, if the decoding mode changes. A label such as "2 beams" leaves some of them implied."""
    new = run.settings[tested]
    old = {**run.resolver.defaults, **run.settings[baseline]}
    if new["do_sample"] == old["do_sample"] and (new["num_beams"] > 1 or old["num_beams"] == 1):
        return ""
    changed = [name for name, value in new.items() if name != RUN and value != old.get(name)]
    return ", ".join(f"{name}={run.labels.short(name, new[name])}" for name in changed)


def _on_requirements(run: Run, verdict: Verdict, broken: str) -> str:
    if verdict.meets is None:
        return ""
    subject = "On the held-out split it" if run.options.holdout else "It"
    if broken:
        return f"{subject} breaks {broken}."
    return f"{subject} meets {' and '.join(map(str, run.requirements))}."


def _on_the_method(run: Run, verdict: Verdict) -> list[str]:
    sentences = []
    if run.tries.method_switched:
        other = "held-out" if run.simultaneous else "simultaneous"
        sentences.append(f"This is a second try: these examples have already given a {other} verdict.")
    if verdict.tried_before:
        rows = "rows" if run.simultaneous else "held-out rows"
        sentences.append(
            f"These {rows} have judged {count(verdict.tried_before, 'other setting')} before, and each try raises "
            "the odds of a lucky one."
        )
    elif run.tries.metric_switched:
        sentences.append("These rows have judged it by another metric before, and each try raises the odds of luck.")
    return sentences


def _on_few_examples(run: Run, verdict: Verdict) -> str:
    has_no_use_for_it = run.simultaneous or run.tries.method_switched or isinstance(run, TunedRun)
    return FEW_EXAMPLES if verdict.outcome == "unclear" and not has_no_use_for_it else ""


def on_batches(run: Run, numbers: Iterable[int], with_advice: bool = True) -> str:
    """A note on rounding, if one of these settings was judged on outputs from 16-bit batches."""
    batched = [number for number in numbers if number in run.replays]
    if not batched:
        return ""
    agreed = [same for number in batched for same in run.replays[number]]
    examples = "held-out examples" if run.options.holdout else "examples"
    rounding = "rounding" if run.identity.dtype == "float32" else "16-bit rounding"
    advice = " as_served=True runs them all that way." if with_advice else ""
    return (
        f"The {examples} ran in batches, whose {rounding} changes single outputs but favours no setting: "
        f"{sum(agreed)} of {count(len(agreed), 'request')} replayed through the handler gave the same text.{advice}"
    )


def _on_cut_off_outputs(run: Run, number: int) -> str:
    owners = {number: "the chosen setting's"}
    if number == run.best:
        owners[number] = "the top setting's"
    owners[BASELINE] = "the baseline's"
    groups = {example.id: example.group for example in run.examples}
    clauses = []
    for split, split_name in SPLIT_NAMES.items():
        parts = []
        for setting, owner in owners.items():
            rows = run.generations.of(split, setting)
            by_example = (rows["finish_reason"] == "length").groupby(rows["id"], sort=False).mean()
            share = by_example.groupby(groups).mean().mean()  # as the table has it
            if share > 0.5:
                parts.append(f"{share:.0%} of {owner}")
        if parts:
            clauses.append(f"on the {split_name} examples, {' and '.join(parts)}")
    if not clauses:
        return ""
    return f"Many outputs were cut off at max_new_tokens: {'; '.join(clauses)}."
