"""A run's verdict: one of its settings against its baseline, and all that bears on it."""

from dataclasses import replace

from ..common.messages import count
from ..space import RUN
from . import bounds
from .run import BASELINE, Run
from .verdict import Parties, Trial, Verdict, judge

STAND_IN = "This holds for the stand-in only; sweep the real model before you change its handler."
FEW_EXAMPLES = 'For the next sweep on so few examples, verdict="simultaneous" finds real gains more often.'


def verdict_on(run: Run, number: int) -> Verdict:
    split, is_best, required = run.judging_side, number == run.best, _is_required(run, number)
    argument = f"setting={run.handle}.best" if is_best else "setting=..."
    anyway = f"Export keeps the baseline; to ship this setting anyway, use export(folder, {argument})."
    advice = ["Export it." if is_best else f"Export it with export(folder, {argument}).", anyway]
    name = f"{'the winner' if is_best else 'the chosen setting'} ({run.label(number)})"
    baseline = f"the baseline of {run.settings[BASELINE][RUN]!r}" if RUN in run.settings[BASELINE] else "the baseline"
    parties = Parties(name, baseline, run.unit_name, *([""] * 3 if required or run.stand_in else advice))
    trial = Trial("", run.critical) if run.simultaneous else Trial("held-out" if run.options["holdout"] else None)
    judged, served = run.judging(number), run.served.get(str(number))
    verdict = judge(judged.units(split, number), judged.units(split, BASELINE), run.scales, parties, trial)
    if is_best and not required and (reason := _none_meets(run) or run.stalemate()):
        verdict = replace(verdict, outcome="keep", needed=None, sentence=f"Keep: {reason}")
    elif number == BASELINE:
        verdict = _on_the_baseline(run, verdict, trial)
    else:
        verdict = replace(verdict, tried_before=run.tried_before.get(number, 0))
        verdict = _with_bounds(run, number, verdict, required).adding(*_method_remarks(run, verdict))
    where = [f"Both ran on {served['on']}."] if served else batch_remarks((run, number), (run, BASELINE))
    verdict = verdict.adding(*_cut_off_remarks(judged, number), *where)
    return verdict.adding(*[STAND_IN] * run.stand_in)


def supported(run: Run) -> int:
    """The setting that the verdict says to serve."""
    verdict = verdict_on(run, run.best)
    return run.best if verdict.required or verdict.outcome in ("better", "unconfirmed") else BASELINE


def _on_the_baseline(run: Run, verdict: Verdict, trial: Trial) -> Verdict:
    outcome, label = "unconfirmed" if trial.side is None else "keep", run.label(BASELINE)
    among = " among the settings that meet the bounds" * bool(run.bounds)
    won = run.best == BASELINE and len(run.table) > 1
    fact = f"the baseline ({label}) won on the tuning examples{among}" if won else f"this is the baseline ({label})"
    units = count(verdict.units, f"{trial.side or ''} {run.unit_name}".strip())
    scored = f" It scored {verdict.score:.3f} {run.scales[0].label} on {units}."
    sentence = f"{outcome.capitalize()}: {fact}.{scored if verdict.units else ''}"
    verdict = replace(verdict, outcome=outcome, needed=None, interval=(0.0, 0.0), sentence=sentence, no_worse=True)
    return _with_bounds(run, BASELINE, verdict, False)


def _is_required(run: Run, number: int) -> bool:
    return bool(run.bounds and number == run.best and run.line(number)["meets"] and not run.line(BASELINE)["meets"])


def _none_meets(run: Run) -> str | None:
    if not run.bounds or run.line(run.best)["meets"]:
        return None
    nearest = run.table.loc[bounds.shortfall(run.bounds, run.table).idxmin()].to_dict()
    return (
        f"no setting meets the bounds, so export keeps the baseline. The nearest ({run.label(nearest['setting'])}) "
        f"breaks {bounds.breaches(run.bounds, nearest)}. Widen the space, or loosen the bounds."
    )


def _with_bounds(run: Run, number: int, verdict: Verdict, required: bool) -> Verdict:
    if required:
        price = f"at a cost of {-verdict.gain:.3f} {verdict.metric}" if verdict.gain < 0 else "at no measured cost"
        lead = f"the baseline breaks {bounds.breaches(run.bounds, run.line(BASELINE))}, so export writes the winner"
        outcome, _, rest = verdict.sentence.partition(": ")
        sentence = f"{outcome if outcome == 'Better' else 'Required'}: {lead}, {price}. {rest[0].upper()}{rest[1:]}"
        verdict = replace(verdict, sentence=sentence, required=True)
    if not run.bounds or not verdict.units:
        return verdict
    broken = bounds.breaches(run.bounds, run.judging(number).line(number, run.judging_side))
    where = "On the held-out side it" if run.options["holdout"] else "It"
    remark = f"{where} breaks {broken}." if broken else f"{where} meets {' and '.join(map(str, run.bounds))}."
    return replace(verdict, meets=not broken).adding(remark)


def _method_remarks(run: Run, verdict: Verdict) -> list[str]:
    remarks = []
    if run.switched:
        other = "held-out" if run.simultaneous else "simultaneous"
        remarks.append(f"This is a second try: these examples have already given a {other} verdict.")
    if verdict.tried_before:
        remarks.append(
            f"These {'held-out ' * (not run.simultaneous)}rows have judged "
            f"{count(verdict.tried_before, 'other candidate')} before, and each try raises the odds of a lucky one."
        )
    few = verdict.outcome == "unclear" and not (run.simultaneous or run.switched or verdict.required)
    return remarks + [FEW_EXAMPLES] * few


def batch_remarks(*sides: tuple[Run, int]) -> list[str]:
    batched = {(id(run), number): run.replays[number] for run, number in sides if number in run.replays}
    agreed = [same for replays in batched.values() for same in replays]
    remark = (
        f"The {'held-out ' * (not sides[0][0].simultaneous)}examples ran in batches, whose 16-bit rounding changes "
        "single outputs but favours no setting: "
        f"{sum(agreed)} of {count(len(agreed), 'request')} replayed through the handler gave the same text. "
        "as_served=True runs them all that way."
    )
    return [remark] if batched else []


def _cut_off_remarks(run: Run, number: int) -> list[str]:
    shares = {
        n: (run.frame.loc[run.frame["setting"] == n, "finish_reason"] == "length").mean() for n in (number, BASELINE)
    }
    whose = {number: "the top setting's" if number == run.best else "the chosen setting's", BASELINE: "the baseline's"}
    parts = [f"{share:.0%} of {whose[n]}" for n, share in shares.items() if share > 0.5]
    return [f"Many outputs were cut off at max_new_tokens: {' and '.join(parts)}."] if parts else []
