"""A widget for reading two settings' outputs, one example at a time."""

import functools
import uuid
from collections import Counter
from typing import Any

import ipywidgets as widgets
import pandas as pd
from IPython.display import display

from ..common import markup
from ..common.messages import count, with_remarks
from ..evidence import side_by_side, slicing
from ..evidence.rows import BASELINE
from ..evidence.run import Run
from ..evidence.scores import MetricSpec
from ..examples.cells import is_blank, transcript
from ..examples.splits import SPLIT_NAMES, TUNING
from .diffs import marked

BY_GAIN = {"largest gain first": False, "largest loss first": True}  # ascending?
MISTAKES = "B's mistakes, worst first"
ORDERS = (*BY_GAIN, MISTAKES, "as in the data")
OUTPUTS = {"A's output": "output_0", "B's output": "output_1"}
ENDINGS = ("any", "either cut off", "neither cut off")
MOST_SUGGESTED = 50


class Browser(widgets.VBox):
    """The widget. It renders only the example on show, so its speed does not depend on how many there are."""

    def __init__(self, run: Run, first: int, second: int, metric: MetricSpec) -> None:
        self._run = run
        self._css_class = f"grugkit-{uuid.uuid4().hex[:12]}"
        self._paired = functools.lru_cache(maxsize=8)(functools.partial(side_by_side.by_example, run))
        settings = self._settings()
        splits = [(name, split) for split, name in SPLIT_NAMES.items() if run.examples_in(split)]
        columns = [("input", "input"), ("reference", "references"), *((name, name) for name in OUTPUTS)]
        columns += [(str(name), name) for name in ("id", *side_by_side.own_columns(run))]
        wide = {"width": "46em"}
        narrow = {"width": "23em"}
        self.first = widgets.Dropdown(description="A", options=settings, value=first, layout=wide)
        self.second = widgets.Dropdown(description="B", options=settings, value=second, layout=wide)
        self.order = widgets.Dropdown(description="Order", options=list(ORDERS), layout=narrow)
        self.ending = widgets.Dropdown(description="Ending", options=ENDINGS, layout=narrow)
        metrics = [(each.for_one_example.name, each.name) for each in run.metrics]
        self.metric = widgets.Dropdown(description="Metric", options=metrics, value=metric.name, layout=narrow)
        self.side = widgets.Dropdown(description="Split", options=splits, layout=narrow)
        self.column = widgets.Dropdown(description="Column", options=columns, layout=narrow)
        self.wanted = widgets.Combobox(description="Holds", placeholder="any text", layout=narrow)
        self.place = widgets.BoundedIntText(1, min=1, description="Example", layout={"width": "13em"})
        self.previous = widgets.Button(description="Previous")
        self.next = widgets.Button(description="Next")
        self.view = widgets.HTML()
        rows = [
            [self.first],
            [self.second],
            [self.order, self.metric, self.ending] if len(metrics) > 1 else [self.order, self.ending],
            [self.column, self.wanted],
            [self.side, self.place, self.previous, self.next],
        ]
        boxes = [widgets.HBox(row, layout={"flex_flow": "row wrap"}) for row in rows]
        hide_static = widgets.HTML(f"<style>.{self._css_class} {{display: none}}</style>", layout={"display": "none"})
        super().__init__([*boxes, self.view, hide_static])

        for control in (self.first, self.second, self.order, self.metric, self.ending, self.side, self.wanted):
            control.observe(self._select, "value")
        self.column.observe(self._choose_column, "value")
        self.place.observe(self._show, "value")
        self.previous.on_click(lambda _: self._move(-1))
        self.next.on_click(lambda _: self._move(1))
        self._select()

    def refresh(self) -> None:
        """Take in the settings and the rows that the run has gained."""
        self._paired.cache_clear()
        for dropdown in (self.first, self.second):
            chosen = dropdown.value
            dropdown.options = self._settings()
            dropdown.value = chosen
        self._select()

    def _settings(self) -> list[tuple[str, int]]:
        numbers = dict.fromkeys([*self._run.table["setting"].tolist(), *range(len(self._run.settings))])
        return [(f"{number}: {self._label(number)}", number) for number in numbers]

    def _move(self, steps: int) -> None:
        self.place.value += steps

    def _label(self, number: int) -> str:
        roles = []
        if number == self._run.best:
            roles.append("winner")
        if number == BASELINE:
            roles.append("baseline")
        return with_remarks(self._run.label(number), roles)

    def _texts(self, rows: pd.DataFrame) -> list[str]:
        """What each of these rows holds in the chosen column."""
        name = self.column.value
        if name in OUTPUTS:
            return rows[OUTPUTS[name]].str.strip().tolist()
        as_text: Any = {"input": transcript, "references": "\n".join}.get(name, slicing.as_text)
        return [as_text(example.columns[name]) for example in rows["example"]]

    def _all_rows(self) -> pd.DataFrame:
        return self._paired(self.first.value, self.second.value, self.side.value, self.metric.value)

    def _all_texts(self) -> list[str]:
        if self.column.value in OUTPUTS:
            return self._texts(self._all_rows())
        return self._texts(pd.DataFrame({"example": self._run.examples}))

    def _choose_column(self, _: Any) -> None:
        values = [text for text, _ in Counter(self._all_texts()).most_common()]
        self.wanted.options = values if len(values) <= MOST_SUGGESTED else []
        self._select()

    def _select(self, _: Any = None) -> None:
        if None in (self.first.value, self.second.value):  # their options are being replaced
            return
        rows = self._all_rows()
        self._ran = len(rows)
        if self.wanted.value and self._ran:
            rows = rows.loc[slicing.holding(self.wanted.value, self._texts(rows), self._all_texts())]
        if self.ending.value != "any":
            cut = (rows["cut_off_0"] > 0) | (rows["cut_off_1"] > 0)
            rows = rows[cut == (self.ending.value == "either cut off")]
        self._rows = self._in_order(rows)
        self.place.value = 1
        self.place.max = max(len(self._rows), 1)
        self._show()

    def _in_order(self, rows: pd.DataFrame) -> pd.DataFrame:
        if self.order.value in BY_GAIN:
            return rows.sort_values("gain", ascending=BY_GAIN[self.order.value], kind="stable")
        if self.order.value != MISTAKES:
            return rows
        metric = self._run.metric(self.metric.value).for_one_example
        if metric.is_a_share:  # any other has no perfect score
            rows = rows[rows["score_1"] != (0 if metric.lower_is_better else 1)]
        return rows.sort_values("score_1", ascending=not metric.lower_is_better, kind="stable")

    def _show(self, _: Any = None) -> None:
        place = self.place.value
        size = len(self._rows)
        self.previous.disabled = place <= 1
        self.next.disabled = place >= size
        if size:
            lead = f"{place:,} of {count(size, f'{SPLIT_NAMES[self.side.value]} example')}."
            self.view.value = self._card(self._rows.iloc[place - 1], lead)
        elif self._ran:
            self.view.value = markup.paragraph("No example passes these filters.")
        else:
            self.view.value = markup.paragraph("Only the winner, the baseline and what you confirm run on this split.")

    def _card(self, row: pd.Series, lead: str) -> str:
        example = row["example"].columns
        lines = [("input", transcript(example["input"]))]
        for name in side_by_side.own_columns(self._run):
            if not is_blank(example[name]) and example[name] != example["input"]:  # the input may come from it
                lines.append((name, example[name]))
        lines += [("reference", text) for text in example["references"]]
        outputs = [markup.mark_line_breaks(row[f"output_{index}"], markup.LONG_RUN) for index in (0, 1)]
        for index, text in enumerate(marked(*outputs)):
            think = row.get(f"think_{index}")
            if isinstance(think, str) and think:
                lines.append((f"{'AB'[index]}'s reasoning", markup.Html(markup.styled(think, "opacity:0.7"))))
            lines.append((_caption(row, index), text))
        cells = "".join(
            f'<div style="opacity:0.7;white-space:pre-wrap">{markup.escape(name)}</div><div dir="auto" '
            f'style="white-space:pre-wrap;overflow-wrap:anywhere;max-height:20em;overflow-y:auto">{markup.escape(text)}</div>'
            for name, text in lines
        )
        metric = self._run.metric(self.metric.value).for_one_example
        heading = markup.paragraph(f"Id {example['id']}. {_comparison(row, metric)}", lead)
        style = "display:grid;grid-template-columns:10em 1fr;gap:0.5em 1em;max-width:60em;margin-bottom:1em"
        return (
            f'<div class="{markup.NO_MATH}" style="line-height:1.5">{heading}<div style="{style}">{cells}</div></div>'
        )

    def _repr_html_(self) -> str:
        """The static view, for where no kernel runs: the largest gain and the largest loss."""
        rows = self._paired(self.first.value, self.second.value, TUNING, self.metric.value)
        leads = {}  # by the row's index, so that one example is shown only once
        if len(rows):
            leads[rows["gain"].idxmax()] = "B's best."
            leads.setdefault(rows["gain"].idxmin(), "B's worst.")
        cards = "".join(self._card(rows.loc[index], lead) for index, lead in leads.items())
        sides = f"A is {self._label(self.first.value)}, and B is {self._label(self.second.value)}."
        heading = markup.paragraph(f"{sides} Run this cell to step through {count(len(rows), 'tuning example')}.")
        output = ".jp-OutputArea-child"
        hide_dead = (
            f"<style>{output}:has(.{self._css_class}) + {output}:not(:has(.widget-vbox)) {{display: none}}</style>"
        )
        return f'<div class="{self._css_class}">{hide_dead}{heading}{cards}</div>'

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        return {**super()._repr_mimebundle_(**options), "text/html": self._repr_html_()}

    def _ipython_display_(self) -> None:
        """Show the static view as an output of its own, since JupyterLab prefers a widget even without a kernel.

        A running widget hides it. It hides the error that a saved notebook shows in the widget's place.
        """
        bundle = self._repr_mimebundle_()
        display({"text/html": bundle.pop("text/html"), "text/plain": bundle["text/plain"]}, raw=True)
        display(bundle | {"text/plain": ""}, raw=True)

    def __repr__(self) -> str:
        return "<A browser of outputs, for a notebook. In a terminal, use results.compare().>"


def _caption(row: pd.Series, index: int) -> str:
    samples = row[f"samples_{index}"]
    cut_off = round(row[f"cut_off_{index}"] * samples)
    lines = [f"{'AB'[index]}: {row[f'score_{index}']:.3f}", count(round(row[f"new_tokens_{index}"]), "token")]
    if cut_off:
        lines[1] += ", cut off" if samples == 1 else f", {cut_off} cut off"
    if f"answer_{index}" in row:
        answer = row[f"answer_{index}"]
        lines.insert(1, "no answer found" if pd.isna(answer) else f"read as {answer}")
    lines += [f"{name} {score:.3f}" for name, score in row[f"others_{index}"].items()]
    if samples > 1:
        lines.append(f"means of {samples} samples; a typical one is shown")
    return "\n".join(lines)


def _comparison(row: pd.Series, metric: MetricSpec) -> str:
    gain = row["gain"]
    if not metric.lower_is_better:
        text = f"B gains {gain:+.3f} {metric.name} on A."
    elif gain == 0:
        text = f"They tie on {metric.label}."
    else:
        text = f"{'B' if gain > 0 else 'A'} is better by {abs(gain):.3f} {metric.label}."
    if row["server"]:
        text += f" Both ran on {row['server']}."
    return text
