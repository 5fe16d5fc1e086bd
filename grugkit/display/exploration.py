"""One input's outputs under many settings, shown so that one sees where they part."""

import itertools
import os
import shutil
import textwrap
from collections.abc import Iterator

import pandas as pd

from ..common import markup
from ..common.messages import count
from .wording import words

Branch = tuple[list[str], list[str]]  # an output's words, and the settings that wrote it
SHARED, PARTING = "opacity:0.5", "font-weight:bold;background:#0072B240"


class Exploration:
    """`table` has a row per setting, the baseline first."""

    def __init__(self, table: pd.DataFrame, labels: list[str]) -> None:
        self.table = table
        found: dict[str, list[str]] = {}
        for label, output, baseline, reason in zip(
            labels, table["output"], table["baseline"], table["finish_reason"], strict=True
        ):
            remarks = ", ".join(["baseline"] * baseline + ["cut off"] * (reason == "length"))
            found.setdefault(output, []).append(f"{label} ({remarks})" if remarks else label)
        first: dict[tuple[str, ...], int] = {}  # relatives stand together, and otherwise in the order of the space

        def place(branch: Branch) -> list[int]:
            return [first.setdefault(tuple(branch[0][: n + 1]), len(first)) for n in range(len(branch[0]))]

        self._branches = sorted(((words(output), names) for output, names in found.items()), key=place)

    def _heading(self) -> str:
        return f"{count(len(self.table), 'setting')} wrote {count(len(self._branches), 'distinct output')}"

    def _repr_html_(self) -> str:
        rows: list[dict[str, str]] = []
        before: list[str] = []
        for parts, names in self._branches:
            shared = len(os.path.commonprefix([before, parts]))
            fork = shared + bool(rows)
            text = markup.styled("".join(parts[:shared]), SHARED) + markup.styled("".join(parts[shared:fork]), PARTING)
            rows.append(
                {"output": markup.Html(text + markup.escape("".join(parts[fork:]))), "settings": "\n".join(names)}
            )
            before = parts
        key = ". Faint words are shared with the row above, and the marked one is where the two part." * (len(rows) > 1)
        return markup.paragraph(self._heading() + key) + markup.table(pd.DataFrame(rows, dtype=object))

    def __repr__(self) -> str:
        width = min(shutil.get_terminal_size().columns, 110)
        return "\n".join([self._heading() + ":", *_tree(self._branches, "", "", width)])


def _tree(branches: list[Branch], lead: str, indent: str, width: int) -> Iterator[str]:
    stem = len(os.path.commonprefix([parts for parts, _ in branches]))
    text = "".join(branches[0][0][:stem]).strip().replace("\n", "⏎")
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
    for fork in forks:
        last = fork is forks[-1]
        yield from _tree(fork, indent + ("└─ " if last else "├─ "), indent + ("   " if last else "│  "), width)
