"""What a sweep tells the user on its way, and keeps as the run's notes."""

from collections import Counter, defaultdict
from typing import Any

from ..backends.backend import FAILED, Backend
from ..common.messages import count, say, warn
from ..common.work import ASKED_FOR, Fallback
from ..evidence.rows import BASELINE, Row
from ..evidence.run import Run
from ..evidence.verdict import FEWEST_GROUPS
from ..examples.cells import is_record, transcript
from ..examples.conversations import HISTORY_COLUMN, SYSTEM_COLUMNS, taken_apart
from ..examples.files.rows import plain_name
from ..examples.splits import TUNING, dependence
from ..metrics import answer_column
from ..profiles.profile import USUAL_THINK_TAGS
from .planning import SweepPlan

LONG_REFERENCE = 80  # characters that a model is unlikely to match by skill
BACKGROUND = {"context", "contexts", "passage", "document", "instruction", "choices", "options"}  # columns
BACKGROUND |= {*SYSTEM_COLUMNS, HISTORY_COLUMN}
MANY = 0.2  # of the outputs
RECITED_SHARE = 0.02  # fewer can be luck, such as a reference that nearly copies its input


def tell(run: Run, text: str | None) -> None:
    if text:
        run.notes.general.append(text)
        say(text)


def _warn(run: Run, text: str) -> None:
    run.notes.general.append(text)
    warn(text)


def about_the_size(run: Run, plan: SweepPlan) -> None:
    settings = f"{count(len(run.settings), 'setting')}, the baseline included,"
    if plan.search:
        settings += f" and {count(plan.search.trials, 'trial')}"
    tuning = len(run.examples_in(TUNING))
    if run.simultaneous:
        say(f"{settings} on {count(tuning, 'example')}.")
    else:
        say(f"{settings} on {count(tuning, 'tuning example')}; {len(run.examples) - tuning:,} held out.")
    groups = len({example.group for example in run.examples_in(run.verdict_split)})
    if groups < FEWEST_GROUPS and (run.options.holdout or run.simultaneous):
        remedy = (
            "Add examples." if run.simultaneous else 'Add examples, or pass verdict="simultaneous" to use them all.'
        )
        noun = run.group_noun if run.simultaneous else f"held-out {run.group_noun}"
        say(f"With {count(groups, noun)}, there are too few for a verdict, which takes {FEWEST_GROUPS}. {remedy}")


def about_the_plan(run: Run, backend: Backend, plan: SweepPlan, shortened: list[Any], checked: int) -> None:
    if plan.listed.merged:
        merged = count(plan.listed.merged, "setting")
        tell(run, f"{merged} merged with an equal one once inactive parameters were dropped.")

    for warning in plan.warnings:
        _warn(run, warning)
    if run.origins.get("max_new_tokens") == "transformers" and not backend.hides_length("transformers"):
        _warn(
            run,
            "The baseline's max_new_tokens=20 is only transformers' fallback. If your handler serves another length, "
            "put it in the profile's defaults or in baseline=.",
        )
    if shortened:
        ids = ", ".join(map(repr, shortened[:5]))
        if len(shortened) > 5:
            ids += ", ..."
        inputs = count(checked, "input")
        _warn(run, f"{len(shortened):,} of {inputs} had to be shortened to fit the prompt ({ids}).")


def about_slow_settings(run: Run, fallbacks: list[Fallback | None]) -> None:
    """Say which settings leave the decode tree, and why. `fallbacks` has an entry for each setting."""
    for fallback, number in Counter(filter(None, fallbacks)).items():
        if fallback.reason == ASKED_FOR:
            continue
        settings = "Every setting" if number == len(fallbacks) else f"{number:,} of {count(len(fallbacks), 'setting')}"
        way = "one example at a time, which is far" if fallback.alone else "as batched generate calls, which is"
        tell(run, f"{settings} will run {way} slower than sharing tokens: {fallback.reason}.")


def about_the_examples(run: Run, prompt_columns: list[str], given: int) -> None:
    if given > len(run.examples):
        tell(
            run,
            f"{count(given - len(run.examples), 'example')} of {given:,} will not be scored: the few-shot examples, "
            "with any copies or others of their groups.",
        )
    for warning in dependence(run.examples, run.options.group, prompt_columns):
        _warn(run, warning)
    rows = [example.columns for example in run.examples]
    with_system = [row for row in rows if isinstance(row["input"], list) and row["input"][0]["role"] == "system"]
    if with_system and "system" in run.varied:
        conversations = count(len(with_system), "conversation")
        _warn(run, f"The system axis has no effect on {conversations} with a system turn of their own.")
    if any(metric.name == "distinct" for metric in run.metrics) and run.options.samples == 1:
        _warn(run, "distinct compares an example's samples, and each has only one; pass samples=4 or so.")
    for name in rows[0]:
        if plain_name(name) not in BACKGROUND or name in (*prompt_columns, run.options.group):
            continue
        if any(_is_unseen(row, name) for row in rows):
            tell(run, f"The model never sees the column {name!r}. If it should, name {{{name}}} in the template.")


def _is_unseen(row: dict[str, Any], name: str) -> bool:
    if not row[name] or row[name] == "[]" or str(row[name]) in transcript(row["input"]):
        return False
    added, _ = taken_apart(row)
    return name not in added


def about_the_references(run: Run, mismatches: list[str]) -> None:
    run.notes.on_metrics += mismatches
    for warning in mismatches:
        warn(warning)


def about_the_outputs(run: Run) -> None:
    """Say so if many outputs score 0 because there was nothing in them to score."""
    total = len(run.rows)
    empty = [row for row in run.rows if not row["output"].strip()]
    if len(empty) >= MANY * total:
        report = _warn if len(empty) > total / 2 else tell
        cause, _ = Counter(_why_empty(run, row) for row in empty).most_common(1)[0]
        report(run, f"{len(empty):,} of {count(total, 'output')} are empty. {cause}")


def about_unread_reasoning(run: Run) -> None:
    """Say so if the model reasons between the usual tags, and the profile does not name them."""
    if run.resolver.profile.think_tags or not run.description.takes_a_profile:
        return
    opening, closing = USUAL_THINK_TAGS
    tagged = sum(row["output"].lstrip().startswith(opening) or closing in row["output"] for row in run.rows)
    if tagged >= MANY * len(run.rows):
        _warn(
            run,
            f"{tagged:,} of {count(len(run.rows), 'output')} hold reasoning, which was scored with the answer. "
            f"To score only the answer, give the profile think_tags={list(USUAL_THINK_TAGS)}.",
        )


def about_the_answers(run: Run) -> None:
    """Say so if a metric found no answer in many outputs."""
    total = len(run.rows)
    for metric in run.metrics:
        column = answer_column(metric.name)
        unread = [row for row in run.rows if column in row and row[column] is None and row["output"].strip()]
        if len(unread) < MANY * total:
            continue
        remedy = 'Ask in the prompt for a last line such as "The answer is ...".'
        if sum(row["finish_reason"] == "length" for row in unread) > len(unread) / 2:
            remedy = "Most of them were cut off, so raise max_new_tokens."
        run.notes.on_metrics.append(
            f"{metric.name} found no answer in {len(unread):,} of {count(total, 'output')}, which score 0, such as "
            f"{unread[0]['output']!r:.80}. {remedy} The column {column} of results.outputs shows what it read.",
        )
        report = warn if len(unread) > total / 2 else say
        report(run.notes.on_metrics[-1])


def _why_empty(run: Run, row: Row) -> str:
    stops = [*run.resolver.profile.stop, *(run.settings[row["setting"]].get("stop_strings") or ())]
    reason = row["finish_reason"]
    may_be_a_stop = reason == "stop" or (reason != "length" and not run.description.tells_stop_from_eos)
    if reason == FAILED:
        return "The server failed on those requests; its log has the cause."
    if row.get("think_cut_off") and reason != "stop":
        return "The reasoning never closed, so there is no answer; raise max_new_tokens, or set a thinking_budget."
    if stops and may_be_a_stop:
        return (
            f"A stop string of {stops} ends a reply before its first word, as when replies begin with a line break. "
            "End the template with what they begin with, or choose another stop string."
        )
    if reason == "content_filter":
        return "The server's content filter withheld them."
    if reason == "length":
        return "They reached max_new_tokens with no visible text, as when a server hides the reasoning; raise it."
    return "The model ended or refused its reply at once; check model.prompt(input), or set min_new_tokens."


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
    unprompted = [row for row in run.rows if not run.settings[row["setting"]].get("nearest_shots")]
    recited = {row["id"] for row in unprompted if any(text in row["output"] for text in long_references[row["id"]])}
    if len(recited) < RECITED_SHARE * len(run.examples):
        return
    with_long = [row for row in run.rows if row["setting"] == BASELINE and long_references[row["id"]]]
    equal = {row["id"] for row in with_long if row["output"].strip() in long_references[row["id"]]}
    if len(equal) > len({row["id"] for row in with_long}) / 2:
        _warn(
            run,
            f"The references of {count(len(equal), 'example')} are the baseline's outputs, word for word. If they are "
            "logged replies, no setting can beat the baseline on them, so write or correct the references. Otherwise "
            "the model has memorised them.",
        )
    else:
        _warn(
            run,
            f"The long reference of {count(len(recited), 'example')} came back word for word. The model may have been "
            "trained on these examples; tune on ones that it has not seen.",
        )
