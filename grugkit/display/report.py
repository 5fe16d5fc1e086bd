"""A sweep as one HTML page that needs no other file, and runs no script."""

import base64
import html
from pathlib import Path

import pandas as pd

from ..common import markup
from ..common.files import replacing
from ..evidence.effects import axis_of
from ..evidence.rows import BASELINE
from ..evidence.run import Run
from ..evidence.side_by_side import side_by_side
from ..evidence.verdict import Verdict
from . import plots, views

HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body {font: 15px/1.5 system-ui, sans-serif; color: #111; background: #fff}
body {max-width: 75em; margin: 2em auto; padding: 0 1em}
table {border-collapse: collapse; font-size: 13px} tr {border-bottom: 1px solid #ddd}
img {display: block; max-width: 100%; margin: 2em 0}
</style>"""


def write(run: Run, verdict: Verdict, path: Path, examples: int) -> Path:
    title = html.escape(f"Generation settings for {run.model_label}")
    parts = [
        HEAD,
        f"<title>{title}</title><h1>{title}</h1>",
        views.as_html(run, verdict, most=None, with_prompt=bool(examples)),
        "<h2>Figures</h2>",
    ]
    for kind in _figure_kinds(run):
        image = base64.b64encode(plots.draw(run, kind).png()).decode()
        parts.append(f'<img alt="{kind} figure" src="data:image/png;base64,{image}">')
    if examples and run.best != BASELINE:
        metric = markup.escape(run.metrics[0].for_one_example.label)
        parts.append(f"<h2>The biggest gains and losses on the tuning examples, in {metric}</h2>")
        parts.append(markup.table(_outputs(run, examples)))
    parts += ["<h2>How it was run</h2>", markup.table(_details(run)), "</html>"]
    with replacing(path) as draft:
        draft.write_text("\n".join(parts), encoding="utf-8", errors="replace")
    return path


def _outputs(run: Run, most: int) -> pd.DataFrame:
    table = side_by_side(run, run.best, run.metrics[0], most=most)
    for name in ("baseline", "winner"):
        table.loc[table.pop(f"{name}_cut_off"), name] += " [cut off]"
    return table


def _figure_kinds(run: Run) -> list[str]:
    axes = {axis_of(name) for name in run.varied}
    applies = {
        "verdict": run.best != BASELINE and run.examples_in(run.verdict_split) and not run.awaits_confirming(run.best),
        "ranking": True,
        "effects": len(axes) > 0,
        "heatmap": len(axes) > 1,
        "cost": True,
    }
    return [kind for kind in applies if applies[kind]]


def _details(run: Run) -> pd.DataFrame:
    details = {"model": run.model_label, "finished": run.finished and f"{run.finished} UTC"}
    for name in ("revision", "dtype", "quantize", "device"):
        details[name] = getattr(run.identity, name)
    for name in ("template", "system"):
        if name not in run.settings[BASELINE]:
            details[name] = getattr(run.description.profile, name)
    for axis, named in run.names.items():
        if axis != "shots":  # those are the user's data, which an instruction that the model proposed may quote
            public = [name for name, value in named.items() if axis != "template" or not run.examples_quoted_by(value)]
            details |= {f"{axis} {name}": named[name] for name in public}
    details["examples"] = f"{len(run.examples):,}, fingerprint {run.data_fingerprint}"
    details |= {f"{metric.name}'s signature": metric.signature for metric in run.metrics if metric.signature}
    details |= vars(run.options) | run.versions
    rows = [(name, str(value)) for name, value in details.items() if value is not None]
    return pd.DataFrame(rows, columns=["", "value"])
