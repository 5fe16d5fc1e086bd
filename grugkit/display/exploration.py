"""One input's outputs under many settings, shown so that one sees where they part."""

import itertools
import os
import shutil
import textwrap
from collections import Counter
from collections.abc import Iterator

import pandas as pd

from ..common import markup
from ..common.messages import count, with_remarks
from .diffs import words

Branch = tuple[list[str], list[str]]  # an output's words, and the settings that wrote it
SHARED = "opacity:0.5"
PARTING = "font-weight:bold;background:#0072B240"


class Exploration:
    """What `explore` returns. `table` has a row per setting, the baseline first, with any reasoning and candidates."""

    def __init__(self, table: pd.DataFrame, labels: list[str]) -> None:
        self.table = table
        self._details = _details(table, labels)
        found: dict[str, list[str]] = {}
        for label, output, baseline, reason in zip(
            labels, table["output"], table["baseline"], table["finish_reason"], strict=True
        ):
            remarks = []
            if baseline:
                remarks.append("baseline")
            if reason == "length":
                remarks.append("cut off")
            found.setdefault(output, []).append(with_remarks(label, remarks))
        ranks: dict[tuple[str, ...], int] = {}  # of each prefix, by when it first appears

        def order(branch: Branch) -> list[int]:
            """Outputs that begin alike stand together, and otherwise in the order of the space."""
            parts, _ = branch
            return [ranks.setdefault(tuple(parts[: end + 1]), len(ranks)) for end in range(len(parts))]

        self._branches = sorted(
            ((words(markup.mark_line_breaks(output)), names) for output, names in found.items()), key=order
        )

    def _heading(self) -> str:
        return f"{count(len(self.table), 'setting')} wrote {count(len(self._branches), 'distinct output')}"

    def _repr_html_(self) -> str:
        rows: list[dict[str, str]] = []
        before: list[str] = []
        for parts, names in self._branches:
            shared = len(os.path.commonprefix([before, parts]))
            fork = shared + 1 if rows else 0
            text = markup.styled("".join(parts[:shared]), SHARED) + markup.styled("".join(parts[shared:fork]), PARTING)
            rows.append(
                {"output": markup.Html(text + markup.escape("".join(parts[fork:]))), "settings": "\n".join(names)}
            )
            before = parts
        heading = self._heading()
        if len(rows) > 1:
            heading += ". Faint words are shared with the row above, and the marked one is where the two part."
        page = markup.paragraph(heading) + markup.table(pd.DataFrame(rows, dtype=object))
        for title, texts in self._details:
            items = "".join(f'<li dir="auto" style="white-space:pre-wrap">{markup.escape(text)}</li>' for text in texts)
            page += (
                f'<details class="{markup.NO_MATH}"><summary>{markup.escape(title)}</summary><ul>{items}</ul></details>'
            )
        return page

    def __repr__(self) -> str:
        width = min(shutil.get_terminal_size().columns, 110)
        lines = [self._heading() + ":", *_tree(self._branches, "", "", width)]
        for title, texts in self._details:
            lines += ["", textwrap.fill(f"{title}:", width)]
            for text in texts:
                printable = _printable(markup.mark_line_breaks(text))
                lines.append(textwrap.fill(printable, width, initial_indent="- ", subsequent_indent="  "))
        return "\n".join(lines)


def _details(table: pd.DataFrame, labels: list[str]) -> list[tuple[str, list[str]]]:
    """A title and some texts for what the outputs do not show: each distinct reasoning, and the other candidates."""
    details = []
    reasoners: dict[str, list[str]] = {}
    for label, row in zip(labels, table.to_dict("records"), strict=True):
        if row.get("think"):
            reasoners.setdefault(row["think"], []).append(label)
        if not row.get("other_candidates"):
            continue
        support = f"has {row['share']:.0%} of the votes"
        if row["select"] == "consensus":
            support = f"has a mean ROUGE-1 of {row['share']:.2f} to all"
        texts = []
        for text, times in Counter(row["other_candidates"]).most_common():
            texts.append(with_remarks(text or "(empty)", [f"{times} times"] if times > 1 else []))
        details.append((f"The other candidates of {label}, whose winner {support}", texts))
    return [(f"The reasoning of {'; '.join(names)}", [think]) for think, names in reasoners.items()] + details


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _tree(branches: list[Branch], lead: str, indent: str, width: int) -> Iterator[str]:
    stem = len(os.path.commonprefix([parts for parts, _ in branches]))
    text = _printable("".join(branches[0][0][:stem]).strip())
    room = max(width, len(indent) + 40)
    if len(branches) == 1:
        yield textwrap.fill(text or "(ends)", room, initial_indent=lead, subsequent_indent=indent)
        names = "; ".join(branches[0][1])
        yield textwrap.fill(names, room, initial_indent=f"{indent}  ← ", subsequent_indent=f"{indent}    ")
        return
    if text:
        yield textwrap.fill(text, room, initial_indent=lead, subsequent_indent=indent)
    rest = [(parts[stem:], names) for parts, names in branches]
    forks = [list(group) for _, group in itertools.groupby(rest, key=lambda branch: branch[0][:1])]
    for fork in forks[:-1]:
        yield from _tree(fork, indent + "├─ ", indent + "│  ", width)
    yield from _tree(forks[-1], indent + "└─ ", indent + "   ", width)
