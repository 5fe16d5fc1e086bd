"""What a sweep tells the user on its way, and keeps as the run's notes."""

from typing import Any

from ..common.messages import count, say, warn
from ..evidence.run import Run
from ..examples.cells import is_record, transcript
from ..examples.files.rows import plain_name
from ..examples.splits import TUNING, dependence
from ..serving.parameters import BEAMS_ONLY
from .planning import SweepPlan

LONG_REFERENCE = 80  # characters that a model is unlikely to match by skill
BACKGROUND = {"context", "contexts", "passage", "document", "instruction", "choices", "options"}  # columns
RECITED_SHARE = 0.02  # fewer can be luck, such as a reference that nearly copies its input


def about_the_plan(run: Run, plan: SweepPlan, shortened: list[Any]) -> None:
    merged, widest, trials = plan.listed.merged, plan.widest, plan.search.trials if plan.search else 0
    tuning, searched = len(run.side(TUNING)), f" and {count(trials, 'trial')}" if trials else ""
    sides = f"{count(tuning, 'tuning example')}; {len(run.examples) - tuning:,} held out"
    say(
        f"{count(len(run.settings), 'setting')}, the baseline included,{searched} on "
        f"{count(tuning, 'example') if run.simultaneous else sides}."
    )
    if merged:
        run.notes.append(f"{count(merged, 'setting')} merged with an equal one once inactive parameters were dropped.")
        say(run.notes[-1])
    cautions = plan.cautions + [
        f"{name} is inactive in every setting, so it has no effect: it needs "
        + ("num_beams above 1." if name in BEAMS_ONLY else "sampling (do_sample=True, or a temperature).")
        for name in widest.inactive
    ]
    if run.origins.get("max_new_tokens") == "transformers" and "server" not in run.description:
        cautions.append(
            "The baseline's max_new_tokens=20 is only transformers' fallback. If your handler serves another length, "
            "put it in the profile's defaults or in baseline=."
        )
    if unreachable := sum(s.get("min_new_tokens", 0) > s.get("max_new_tokens", float("inf")) for s in widest.settings):
        cautions.append(
            f"min_new_tokens is above max_new_tokens in {count(unreachable, 'setting')}, which never end early."
        )
    if shortened:
        named = ", ".join(map(repr, shortened[:5])) + ", ..." * (len(shortened) > 5)
        cautions.append(
            f"{len(shortened):,} of {count(len(run.examples), 'input')} had to be shortened to fit the prompt "
            f"({named})."
        )
    for caution in cautions:
        run.notes.append(caution)
        warn(caution)


def about_the_examples(run: Run, asked: list[str], misfits: list[str], given: int) -> None:
    if unscored := given - len(run.examples):
        run.notes.append(
            f"{count(unscored, 'example')} of {given:,} will not be scored: the worked examples, with any copies or "
            "others of their groups."
        )
        say(run.notes[-1])
    cautions = [*dependence(run.examples, run.options["group"], asked), *misfits]
    inputs = [example.columns["input"] for example in run.examples]
    own = sum(isinstance(given, list) and given[0]["role"] == "system" for given in inputs)
    if own and "system" in run.shown:
        cautions.append(
            f"The system axis has no effect on {count(own, 'conversation')} with a system turn of their own."
        )
    if any(scale.name == "distinct" for scale in run.scales) and run.options["samples"] == 1:
        cautions.append("distinct compares an example's samples, and each has only one; pass samples=4 or so.")
    for caution in cautions:
        run.notes.append(caution)
        warn(caution)
    rows = [example.columns for example in run.examples]
    for name in rows[0]:
        unused = plain_name(name) in BACKGROUND and name not in asked
        if unused and any(row[name] and str(row[name]) not in transcript(row["input"]) for row in rows):
            run.notes.append(
                f"The model never sees the column {name!r}. If it should, name {{{name}}} in the template."
            )
            say(run.notes[-1])


def about_memorising(run: Run) -> None:
    long = {
        example.id: [
            text.strip()
            for text in example.columns["references"]
            if len(text) >= LONG_REFERENCE and not is_record(text) and text.strip() not in str(example.columns["input"])
        ]
        for example in run.examples
    }
    recited = {row["id"] for row in run.rows if any(text in row["output"] for text in long[row["id"]])}
    if len(recited) >= RECITED_SHARE * len(run.examples):
        run.notes.append(
            f"The long reference of {count(len(recited), 'example')} came back word for word. The model may have been "
            "trained on these examples; tune on ones that it has not seen."
        )
        warn(run.notes[-1])
