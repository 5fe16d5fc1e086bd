"""A run in words and a short table, for a terminal or a notebook."""

import shutil
import textwrap
from typing import Any

import pandas as pd

from ..common import markup
from ..common.messages import count, with_remarks
from ..evidence.rows import BASELINE, SHARES
from ..evidence.run import Run
from ..evidence.tuned_run import TunedRun
from ..evidence.verdict import Verdict
from ..examples.splits import TUNING

SHOWN_ROWS = 10
DROPPED = "dropped"  # in place of a rank


def heading(run: Run) -> str:
    examples = count(len(run.examples_in(TUNING)), "tuning example")
    return f"{count(len(run.table), 'setting')} of {run.model_label} on {examples}, with 95% intervals"


def ranking(run: Run, most: int | None) -> pd.DataFrame:
    """The top rows and the baseline, as text."""
    table = run.table
    if most:
        table = table[(table.index < most) | table["baseline"]]
    is_dropped = table["examples"] < run.table["examples"].max()
    ranks = [DROPPED if dropped else str(index + 1) for index, dropped in is_dropped.items()]
    columns: dict[str, Any] = {"rank": ranks, "setting": [setting_label(run, number) for number in table["setting"]]}
    first, *others = run.metrics
    intervals = table[[first.name, f"{first.name}_low", f"{first.name}_high"]].to_numpy()
    columns[first.label] = [f"{score:.3f} [{low:.3f}, {high:.3f}]" for score, low, high in intervals]
    for metric in others:
        columns[metric.label] = table[metric.name].map("{:.3f}".format)
    columns["new tokens"] = table["new_tokens"].round(1)
    if "select" in table:  # the new tokens are the served candidate's alone
        columns["decoded"] = table["decoded_tokens"].round(1)
    columns |= {name.replace("_", " "): table[name].map("{:.0%}".format) for name in SHARES if name in table}
    if (run.generations.frame["finish_reason"] == "unknown").all():
        columns["cut off"] = "unknown"
    if "weights_gb" in table:
        columns["weights"] = [f"{row.weights_gb:.3g} GB in {row.precision}" for row in table.itertuples()]
    if run.requirements:
        columns["meets the requirements"] = table["meets"].map({True: "yes", False: "no"})
    if run.table["examples"].nunique() > 1:  # a race dropped some
        columns["examples"] = table["examples"]
    return pd.DataFrame(columns)


def setting_label(run: Run, number: int) -> str:
    if number == BASELINE:
        return f"{run.label(number)} (baseline)"
    return run.label(number)


def notes(run: Run) -> list[str]:
    work = run.work
    if not work:  # several runs as one
        return []
    made = with_remarks(
        run.description.on_work(work), [f"{reason}: {number:,}" for reason, number in work["reasons"].items()]
    )
    generations = f"Generations: {made}, {work['reused']:,} reused from the store."
    return [
        *run.notes.general,
        *_on_stages(run),
        *run.notes.on_metrics,
        *run.notes.on_judges,
        *work.get("trials", ()),
        generations,
    ]


def _on_stages(run: Run) -> list[str]:
    parts = []
    for stage in run.stages if isinstance(run, TunedRun) else ():
        if stage["gain"]:
            parts.append(f"{stage['name']} {stage['gain']:+.3f} ({run.label(stage['leader'])})")
        elif stage["gain"] is not None:
            parts.append(f"{stage['name']} nothing")
    if not parts:
        return []
    return [f"What each stage added, on tuning examples: {'; '.join(parts)}."]


def origins(run: Run) -> str:
    by_origin: dict[str, list[str]] = {}
    for name, origin in run.origins.items():
        by_origin.setdefault(origin, []).append(f"{name}={run.labels.short(name, run.settings[BASELINE][name])}")
    sources = {
        **run.description.sources_of_defaults,
        "locked": "the profile's locks",
        "baseline": "baseline= or tune" if isinstance(run, TunedRun) else "baseline=",
        "default": "grugkit",
    }
    parts = [f"{', '.join(values)} from {sources.get(origin, origin)}" for origin, values in by_origin.items()]
    return f"Baseline: {'; '.join(parts)}."


def _on_the_rows(run: Run, shown: pd.DataFrame) -> list[str]:
    lines = []
    if DROPPED in shown["rank"].values:
        lines.append("Dropped settings were stopped early. They ran on fewer examples, so their scores are not ranked.")
    if len(shown) < len(run.table):
        lines.append(
            f"This shows {len(shown)} of the {len(run.table):,} settings; {run.variable_name}.table has them all."
        )
    return lines


def as_text(run: Run, verdict: Verdict) -> str:
    width = min(shutil.get_terminal_size().columns, 120)
    rows = ranking(run, SHOWN_ROWS)
    longest = rows["setting"].str.len().max()
    rows["setting"] = rows["setting"].str.ljust(longest)
    gaps = {name: len(name) + 2 for name in rows.columns[2:]}
    table = rows.rename(columns={"setting": "setting".ljust(longest)}).to_string(index=False, col_space=gaps)
    footer = "\n".join(textwrap.fill(line, width) for line in (*_on_the_rows(run, rows), origins(run), *notes(run)))
    return f"{heading(run)}:\n\n{table}\n\n{footer}\n\n{verdict.as_text(width=width)}"


def as_html(run: Run, verdict: Verdict, most: int | None = SHOWN_ROWS, with_prompt: bool = True) -> str:
    rows = ranking(run, most)
    footer = "".join(markup.paragraph(line) for line in (*_on_the_rows(run, rows), origins(run), *notes(run)))
    table = markup.paragraph(heading(run) + ":") + markup.table(rows)
    prompt = _winners_prompt(run) if with_prompt else ""
    return f'<div>{verdict._repr_html_()}{prompt}{table}<div style="opacity:0.75;font-size:90%">{footer}</div></div>'


def _winners_prompt(run: Run) -> str:
    prompt = run.prompts.samples.get(str(run.best))
    if not prompt:
        return ""
    owner = "baseline" if run.best == BASELINE else "winner"
    style = "white-space:pre-wrap;word-break:normal;overflow-wrap:anywhere;max-width:60em;max-height:40em;"
    style += "overflow-y:auto;border-left:3px solid #888;padding:0.5em;margin:0 0 1em"
    text = f'<pre class="{markup.NO_MATH}" dir="auto" style="{style}">{markup.escape(prompt)}</pre>'
    return markup.paragraph(f"The {owner}'s prompt, for one example:") + text
