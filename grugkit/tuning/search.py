"""The one search loop. A proposer gives it settings, a batch at a time, and reads their scores from the run.

A grid is a single batch. `trials.py` proposes for ranges, and `staged_search.py` for `tune`.
"""

import contextlib
from collections.abc import Generator, Sequence
from typing import NamedTuple

from ..evidence.run import Run
from ..examples.splits import TUNING
from .evaluator import Evaluator
from .racing import race_settings


class Batch(NamedTuple):
    label: str  # for the progress bar
    numbers: Sequence[int]  # of settings that the run holds


Proposer = Generator[Batch, None, None]


def search(run: Run, evaluator: Evaluator, proposer: Proposer, race: bool) -> None:
    """Add each batch's rows to the run: on all tuning examples, or in a race on as many as each setting deserves."""
    with contextlib.closing(proposer):
        for label, numbers in proposer:
            if race:
                race_settings(run, evaluator, numbers, label)
            else:
                settings = {number: run.settings[number] for number in numbers}
                run.add(evaluator.evaluate(run, run.examples_in(TUNING), settings, label))


def listed_settings(run: Run) -> Proposer:
    yield Batch("Tuning", range(len(run.settings)))
