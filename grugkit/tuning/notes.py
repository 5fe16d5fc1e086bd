"""What a sweep tells the user on its way, and keeps as the run's notes."""

import math
from collections import defaultdict
from typing import Any

from ..common.messages import count, say, warn
from ..evidence.run import BASELINE, Run
from ..evidence.verdict import FEWEST_UNITS
from ..examples.cells import is_record, transcript
from ..examples.files.rows import plain_name
from ..examples.splits import TUNING, dependence
from ..serving.parameters import BEAMS_ONLY
from .planning import SweepPlan

LONG_REFERENCE = 80  # characters that a model is unlikely to match by skill
BACKGROUND = {"context", "contexts", "passage", "document", "instruction", "choices", "options"}  # columns
RECITED_SHARE = 0.02  # fewer can be luck, such as a reference that nearly copies its input


def _tell(run: Run, text: str) -> None:
    run.notes.append(text)
    say(text)


def _caution(run: Run, text: str) -> None:
    run.notes.append(text)
    warn(text)


def about_the_plan(run: Run, plan: SweepPlan, shortened: list[Any]) -> None:
    settings = f"{count(len(run.settings), 'setting')}, the baseline included,"
    if plan.search:
        settings += f" and {count(plan.search.trials, 'trial')}"
    tuning = len(run.examples_in(TUNING))
    if run.simultaneous:
        say(f"{settings} on {count(tuning, 'example')}.")
    else:
        say(f"{settings} on {count(tuning, 'tuning example')}; {len(run.examples) - tuning:,} held out.")
    units = len({example.unit for example in run.examples_in(run.verdict_split)})
    if units < FEWEST_UNITS and (run.options["holdout"] or run.simultaneous):
        remedy = (
            "Add examples." if run.simultaneous else 'Add examples, or pass verdict="simultaneous" to use them all.'
        )
        unit = run.unit_name if run.simultaneous else f"held-out {run.unit_name}"
        say(f"With {count(units, unit)}, there are too few for a verdict, which takes {FEWEST_UNITS}. {remedy}")
    if plan.listed.merged:
        merged = count(plan.listed.merged, "setting")
        _tell(run, f"{merged} merged with an equal one once inactive parameters were dropped.")

    for caution in plan.cautions:
        _caution(run, caution)
    for name in plan.widest.inactive:
        needs = "num_beams above 1" if name in BEAMS_ONLY else "sampling (do_sample=True, or a temperature)"
        _caution(run, f"{name} is inactive in every setting, so it has no effect: it needs {needs}.")
    if run.origins.get("max_new_tokens") == "transformers" and "server" not in run.description:
        _caution(
            run,
            "The baseline's max_new_tokens=20 is only transformers' fallback. If your handler serves another length, "
            "put it in the profile's defaults or in baseline=.",
        )
    endless = [s for s in plan.widest.settings if s.get("min_new_tokens", 0) > s.get("max_new_tokens", math.inf)]
    if endless:
        _caution(
            run, f"min_new_tokens is above max_new_tokens in {count(len(endless), 'setting')}, which never end early."
        )
    if shortened:
        ids = ", ".join(map(repr, shortened[:5]))
        if len(shortened) > 5:
            ids += ", ..."
        inputs = count(len(run.examples), "input")
        _caution(run, f"{len(shortened):,} of {inputs} had to be shortened to fit the prompt ({ids}).")


def about_the_examples(run: Run, prompt_columns: list[str], misfits: list[str], given: int) -> None:
    if given > len(run.examples):
        _tell(
            run,
            f"{count(given - len(run.examples), 'example')} of {given:,} will not be scored: the worked examples, with "
            "any copies or others of their groups.",
        )
    for caution in dependence(run.examples, run.options["group"], prompt_columns) + misfits:
        _caution(run, caution)
    rows = [example.columns for example in run.examples]
    with_system = [row for row in rows if isinstance(row["input"], list) and row["input"][0]["role"] == "system"]
    if with_system and "system" in run.varied:
        conversations = count(len(with_system), "conversation")
        _caution(run, f"The system axis has no effect on {conversations} with a system turn of their own.")
    if any(metric.name == "distinct" for metric in run.metrics) and run.options["samples"] == 1:
        _caution(run, "distinct compares an example's samples, and each has only one; pass samples=4 or so.")
    for name in rows[0]:
        if plain_name(name) not in BACKGROUND or name in (*prompt_columns, run.options["group"]):
            continue
        if any(row[name] and str(row[name]) not in transcript(row["input"]) for row in rows):
            _tell(run, f"The model never sees the column {name!r}. If it should, name {{{name}}} in the template.")


def about_memorising(run: Run) -> None:
    long_references = defaultdict(list)
    for example in run.examples:
        for text in example.columns["references"]:
            if (
                len(text) >= LONG_REFERENCE
                and not is_record(text)
                and text.strip() not in str(example.columns["input"])
            ):
                long_references[example.id].append(text.strip())
    recited = {row["id"] for row in run.rows if any(text in row["output"] for text in long_references[row["id"]])}
    if len(recited) < RECITED_SHARE * len(run.examples):
        return
    with_long = [row for row in run.rows if row["setting"] == BASELINE and long_references[row["id"]]]
    equal = {row["id"] for row in with_long if row["output"].strip() in long_references[row["id"]]}
    if len(equal) > len({row["id"] for row in with_long}) / 2:
        _caution(
            run,
            f"The references of {count(len(equal), 'example')} are the baseline's outputs, word for word. If they are "
            "logged replies, no setting can beat the baseline on them, so write or correct the references. Otherwise "
            "the model has memorised them.",
        )
    else:
        _caution(
            run,
            f"The long reference of {count(len(recited), 'example')} came back word for word. The model may have been "
            "trained on these examples; tune on ones that it has not seen.",
        )
