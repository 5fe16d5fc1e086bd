"""One input's outputs under many settings, shown so that one sees where they part."""

import itertools
import os
import shutil
import textwrap
from collections.abc import Iterator

import pandas as pd

from ..common import markup
from ..common.messages import count, with_remarks
from .diffs import words

Branch = tuple[list[str], list[str]]  # an output's words, and the settings that wrote it
SHARED = "opacity:0.5"
PARTING = "font-weight:bold;background:#0072B240"


class Exploration:
    """`table` has a row per setting, the baseline first."""

    def __init__(self, table: pd.DataFrame, labels: list[str]) -> None:
        self.table = table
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
        return markup.paragraph(heading) + markup.table(pd.DataFrame(rows, dtype=object))

    def __repr__(self) -> str:
        width = min(shutil.get_terminal_size().columns, 110)
        return "\n".join([self._heading() + ":", *_tree(self._branches, "", "", width)])


def _tree(branches: list[Branch], lead: str, indent: str, width: int) -> Iterator[str]:
    stem = len(os.path.commonprefix([parts for parts, _ in branches]))
    text = "".join(branches[0][0][:stem]).strip()
    text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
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
