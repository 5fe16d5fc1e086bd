"""HTML and spreadsheets in which users' text stays text."""

import html
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from .files import replacing
from .messages import count, warn

NO_MATH = "tex2jax_ignore mathjax_ignore"
# No fixed colours, so that tables read in a light and in a dark theme.
CELL = "text-align:{};vertical-align:top;white-space:pre-wrap;padding:0.3em 0.7em;max-width:none"
FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
LONG_RUN = 3  # line breaks in a row, which is more than a gap between paragraphs
LONGEST_CELL = 32_767
NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class Html(str):
    """Markup that grugkit built from escaped parts."""


def escape(text: Any) -> str:
    """Escape text for HTML and MathJax, which cannot pair delimiters that lie in separate elements."""
    if isinstance(text, Html):
        return text
    return re.sub(r"[$\\]", r"<span>\g<0></span>", html.escape(str(text)))


def mark_line_breaks(text: str, shortest_run: int = 1) -> str:
    """Replace each run of at least this many line breaks by one visible mark."""

    def mark(run: re.Match) -> str:
        breaks = run[0].count("\n")
        return "⏎" if breaks == 1 else f"⏎×{breaks} "

    return re.sub(rf"\n(?:[^\S\n]*\n){{{shortest_run - 1},}}", mark, text)


def styled(text: str, style: str) -> str:
    if not text:
        return ""
    return f'<span style="{style}">{escape(text)}</span>'


def paragraph(text: str, lead: str = "") -> str:
    """An HTML paragraph, which starts with `lead` in bold."""
    content = escape(text)
    if lead:
        content = f"<b>{escape(lead)}</b> {content}"
    return f'<p class="{NO_MATH}" style="max-width:60em">{content}</p>'


def labelled_lines(lines: Iterable[tuple[str, str, str]]) -> str:
    """An HTML table with a row for each label, text and optional figure."""
    left = CELL.format("left")
    rows = []
    for label, text, figure in lines:
        cells = f'<td style="{left};opacity:0.75;white-space:nowrap">{escape(label)}</td>'
        cells += f'<td colspan="{1 if figure else 2}" style="{left}">{escape(text)}</td>'
        if figure:
            cells += f'<td style="{left}"><b>{escape(figure)}</b></td>'
        rows.append(f"<tr>{cells}</tr>")
    if not rows:
        return ""
    return f'<table class="{NO_MATH}" style="table-layout:auto;margin-left:0;max-width:60em">{"".join(rows)}</table>'


def table(frame: pd.DataFrame, most: int | None = None, index: bool = False) -> str:
    shown = frame.head(most or len(frame))
    if index:
        shown = shown.reset_index(names=[name or "" for name in shown.index.names], allow_duplicates=True)
    styles = [_style(column) for _, column in shown.items()]

    def row(tag: str, texts: Iterable[str]) -> str:
        cells = (f'<{tag} dir="auto" style="{style}">{text}</{tag}>' for style, text in zip(styles, texts, strict=True))
        return f"<tr>{''.join(cells)}</tr>"

    names = row("th", (escape(name).replace("_", "_<wbr>") for name in shown.columns))
    body = "".join(row("td", (escape(_cell(value)) for value in values)) for values in shown.itertuples(index=False))
    rest = ""
    if len(shown) < len(frame):
        rest = paragraph(f"The first {len(shown)} of {len(frame):,} rows.")
    head = f'<table class="{NO_MATH}" style="table-layout:auto;margin-left:0"><thead>{names}</thead>'
    return f'<div style="overflow-x:auto">{head}<tbody>{body}</tbody></table></div>{rest}'


def _style(column: pd.Series) -> str:
    if pd.api.types.is_numeric_dtype(column):
        return CELL.format("right")
    style = CELL.format("left;text-align:start")  # JupyterLab drops "start" from a notebook that it does not trust
    longest = max((len(str(value)) for value in column), default=0)
    if longest > 40:
        style += f";min-width:{16 if longest > 150 else 6}em;overflow-wrap:anywhere"
    return style


def _cell(value: Any) -> Any:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, str) and not isinstance(value, Html):
        return mark_line_breaks(value, LONG_RUN)
    if isinstance(value, float):
        return f"{round(value, 3):g}"
    return value


class TextFrame(pd.DataFrame):
    """A DataFrame that shows whole texts in a notebook, and shows them as text."""

    @property
    def _constructor(self) -> type:
        return TextFrame

    def _repr_html_(self) -> str:
        return table(self, pd.get_option("display.max_rows"), index=True)


def write_sheet(frame: pd.DataFrame, path: str | os.PathLike) -> Path:
    """Save as .csv or .xlsx, with no cell that a spreadsheet would run as a formula."""
    path = Path(path)
    if path.suffix.lower() not in (".csv", ".xlsx"):
        raise ValueError(f"the file's name must end in .csv or .xlsx, got {path.name!r}")
    with replacing(path) as draft:
        if path.suffix.lower() == ".csv":
            guarded = frame.map(_without_formula).rename(columns=_without_formula)
            guarded.to_csv(draft, index=False, encoding="utf-8-sig")  # the BOM tells Excel that this is UTF-8
        else:
            _write_workbook(frame, draft)
    return path


def _write_workbook(frame: pd.DataFrame, path: Path) -> None:
    long = sum(isinstance(value, str) and len(value) > LONGEST_CELL for value in frame.to_numpy(object).flat)
    if long:
        warn(
            f"{path.name} holds only the first {LONGEST_CELL:,} characters of {count(long, 'text')}, since no Excel "
            "cell takes more; save as .csv to keep them whole"
        )
    frame = frame.map(_for_excel)
    with pd.ExcelWriter(path, engine="openpyxl") as writer:
        frame.to_excel(writer, index=False)
        for cells in writer.book.active.iter_rows():
            for cell in cells:
                if isinstance(cell.value, str):
                    cell.data_type = "s"


def _for_excel(value: Any) -> Any:
    if isinstance(value, str):
        return NOT_IN_XML.sub("\ufffd", value[:LONGEST_CELL])
    return value


def _without_formula(value: Any) -> Any:
    if isinstance(value, str) and FORMULA.match(value):
        return f"'{value}"
    return value
