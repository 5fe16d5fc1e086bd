"""The tuning examples as a pool to look up shots in, and as the yardstick of no model at all."""

from collections.abc import Sequence

from ..backends.prompts import system_columns
from ..evidence.rows import NO_MODEL, Row
from ..evidence.run import Run
from ..examples.conversations import for_template
from ..examples.sameness import Example
from ..examples.splits import TUNING
from ..metrics.choices import with_letters
from ..serving.pool import Pool
from .scoring import Scorer


def tuning_pool(examples: Sequence[Example], fields: Sequence[str], first_index: int | None) -> Pool:
    """One row for each distinct input that has a reference, in an order that the file's order does not change."""
    tuning = [example for example in examples if example.split == TUNING and example.columns["references"]]
    distinct = {example.key: example for example in sorted(tuning, key=lambda example: example.content)}
    if not distinct:
        raise ValueError("nearest_shots shows examples with their answers, and no tuning example has a reference")
    shots = with_letters({"shots": [example.columns for example in distinct.values()]}, first_index, ())["shots"]
    groups: dict[str, int] = {}
    rows = []
    for example, shot in zip(distinct.values(), shots, strict=True):
        shot = for_template(shot, [*fields, *system_columns(shot)])
        row = {name: shot[name] if name == "input" else str(shot[name]) for name in fields if name in shot}
        rows.append(row | {"reference": shot["references"][0], "group": groups.setdefault(example.unit, len(groups))})
    return Pool(rows)


def copied_answers(run: Run, pool: Pool, fields: Sequence[str], scorer: Scorer) -> list[Row]:
    """For each example of the verdict, a scored row whose output is the answer of the nearest tuning example."""
    rows = []
    examples = run.examples_in(run.verdict_split)
    for example in examples:
        columns = for_template(example.columns, [*fields, *system_columns(example.columns)])
        nearest = pool.nearest([columns[name] for name in fields], fields, 1)
        row = {"id": example.id, "split": example.split, "setting": NO_MODEL, "seed": None, "finish_reason": "eos"}
        row |= {"output": nearest[0]["reference"] if nearest else "", "new_tokens": 0, "prompt_tokens": 0, "cost": 0}
        rows.append(row)
    return scorer(rows, {example.id: example.columns for example in examples})
