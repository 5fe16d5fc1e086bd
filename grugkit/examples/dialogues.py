"""Finding the rows of one dialogue, where a later row's input holds an earlier row's answer."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .cells import transcript

BETWEEN_TURNS = re.compile(r"\n|(?<!\S)\S{1,20}:(?!\S)")  # a line break, or a speaker such as "Agent:"
MOST_VARIANTS = 3  # an exchange with more different pasts or futures is a stock phrase, such as a greeting
SHORTEST_ECHO = 20  # characters of an answer that is another row's whole input, and not by chance


def linked_rows(rows: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Pairs of positions: a row, and one that holds its answer. `keys` are equal for copies of an input."""
    inputs = [_turns(transcript(row["input"])) for row in rows]
    askers = defaultdict(list)  # by an exchange: the rows that end in its question, and have its answer
    for position, (row, turns) in enumerate(zip(rows, inputs, strict=True)):
        answer = _turns(row["references"][0]) if row["references"] else []
        if turns and answer:
            askers[turns[-1], answer[0]].append(position)
        if len(answer) == 1 and len(answer[0]) >= SHORTEST_ECHO:
            askers["", answer[0]].append(position)

    holders = defaultdict(list)
    futures = defaultdict(set)
    for position, turns in enumerate(inputs):
        if len(turns) == 1:
            turns = ["", *turns]
        for index, exchange in enumerate(itertools.pairwise(turns)):
            if exchange in askers:
                holders[exchange].append(position)
                futures[exchange].add(tuple(turns[index + 2 : index + 3]))

    for exchange, later in holders.items():
        earlier = askers[exchange]
        variants = max(len({keys[position] for position in earlier}), len(futures[exchange]))
        is_boilerplate = len(later) > len(rows) / 2
        if variants <= MOST_VARIANTS and not is_boilerplate:
            yield from ((earlier[0], position) for position in [*earlier, *later])


def _turns(text: str) -> list[str]:
    turns = (" ".join(part.split()) for part in BETWEEN_TURNS.split(text))
    return [turn for turn in turns if turn]
