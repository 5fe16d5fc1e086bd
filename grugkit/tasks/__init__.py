"""The kinds of task that `tune` knows, and which of them some references show."""

from ..common.messages import check_choice
from .base import References, TaskType
from .labels import Classification, MultiLabel, MultipleChoice
from .structured import Json, ToolCall
from .text import Number, ShortAnswer, Text

TASKS: dict[str, type[TaskType]] = {
    task.name: task for task in (Classification, MultiLabel, MultipleChoice, Number, Json, ToolCall, ShortAnswer, Text)
}


def check_name(name: str | None) -> None:
    if name is not None:
        check_choice("task", name, list(TASKS))


def task_for(references: References, name: str | None, metric: str | None = None) -> TaskType:
    """The task with this name, or else the only one that fits the references.

    If the user has named a `metric`, all tasks would be scored alike, so several may fit.
    """
    if not references.tuning:
        return Text(references)
    if name:
        return TASKS[name](references)
    for task in (MultipleChoice, ToolCall):  # a column of options or tools settles it
        if task.fits(references):
            return task(references)

    fitting: list[type[TaskType]] = [task for task in (Json, MultiLabel, Number) if task.fits(references)]
    if not fitting:
        fitting = [task for task in (ShortAnswer, Text) if task.fits(references)]
    if Classification.fits(references):
        fitting.append(Classification)
    if metric:
        fitting = [task for task in fitting if task.metric == metric][:1] or fitting[:1]
    if len(fitting) > 1:
        options = "".join(f'\n  task="{task.name}": {task.meaning}, scored by {task.metric}' for task in fitting)
        raise ValueError(
            f"the references, such as {references.sample!r:.80}, fit several tasks that are scored differently. "
            f"Say which one it is with task= (--task):{options}"
        )
    return fitting[0](references)
