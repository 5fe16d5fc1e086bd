"""Running a task's no-model baselines on the examples of a verdict."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..backends.prompts import system_columns
from ..common.fingerprints import unit_interval
from ..evidence.rows import COUNTS, NO_MODEL, Row
from ..evidence.run import Run
from ..examples.conversations import for_template
from ..examples.sameness import Example
from ..examples.splits import HOLDOUT, TUNING
from ..tasks import TaskType
from .pools import tuning_pool
from .scoring import Scorer

FOLDS = 5  # where nothing is held out, so that no example is answered by a baseline that was fitted on it
Answers = dict[str, dict[Any, str]]  # by a baseline's name, and then by an example's id


def answers_without_a_model(task: TaskType, run: Run, given: Sequence[Example], asked: Sequence[Example]) -> Answers:
    """Each baseline's answers to `asked`, after fitting it on the tuning examples among `given`."""
    fields = run.resolver.profile.fields
    folds = defaultdict(list)
    for example in asked:
        folds[_fold(example)].append(example)
    answers: Answers = defaultdict(dict)
    for fold, examples in folds.items():
        training = [example for example in given if example.split == TUNING and _fold(example) != fold]
        if not any(example.columns["references"] for example in training):
            return {}
        pool = tuning_pool(training, fields, run.prompts.first_index)
        inputs = [_fields_of(example, fields) for example in examples]
        for baseline in task.no_model_baselines:
            texts = baseline.answer(pool, inputs)
            answers[baseline.name] |= {example.id: text for example, text in zip(examples, texts, strict=True)}
    return answers


def scored(answers: Answers, run: Run, scorer: Scorer) -> dict[str, list[Row]]:
    """Each baseline's rows for the examples of the run's verdict."""
    examples = {example.id: example.columns for example in run.examples_in(run.verdict_split)}
    same = {"split": run.verdict_split, "setting": NO_MODEL, "seed": None, "finish_reason": "eos"}
    same |= dict.fromkeys(COUNTS, 0)
    return {
        name: scorer([{"id": id, **same, "output": texts[id]} for id in examples], examples)
        for name, texts in answers.items()
    }


def _fold(example: Example) -> int | None:
    if example.split == HOLDOUT:
        return None
    return int(FOLDS * unit_interval("fold", example.group))


def _fields_of(example: Example, fields: Sequence[str]) -> dict[str, Any]:
    columns = for_template(example.columns, [*fields, *system_columns(example.columns)])
    return {name: columns[name] if name == "input" else str(columns[name]) for name in fields}
