"""Instructions that a chat model proposes, from tuning examples and from the leader's mistakes."""

from collections.abc import Sequence

from ..backends.backend import Task
from ..evidence.run import Run
from ..examples.cells import transcript
from ..examples.sameness import Example
from ..examples.splits import TUNING
from ..space import resolve
from .evaluator import Evaluator

SHOWN = 4  # examples in one question
MOST_CHARACTERS = 400  # of each of their texts
LENGTH = 64  # tokens of an instruction
FROM_EXAMPLES = (
    "Someone followed one instruction, and wrote these outputs for these inputs.\n\n{}\n\n"
    "Write that instruction, in one or two sentences. Give only the instruction."
)
FROM_MISTAKES = (
    "A model got these wrong.\n\n{}\n\n"
    "Write an instruction that would lead it to the right outputs, in one or two sentences. Give only the instruction."
)


def proposed_instructions(run: Run, evaluator: Evaluator) -> list[str]:
    examples = {example.id: example for example in run.examples_in(TUNING) if example.columns["references"]}
    metric = run.metrics[0]
    rows = [row for row in run.rows if row["setting"] == run.best and row["id"] in examples]
    worst = sorted(rows, key=lambda row: metric.sign * row[metric.name])[:SHOWN]
    fields = run.resolver.profile.fields
    cases = [_case(example, fields) for example in list(examples.values())[:SHOWN]]
    mistakes = [
        f"{_case(examples[row['id']], fields)}\nWrong output: {row['output'][:MOST_CHARACTERS]}" for row in worst
    ]
    questions = [FROM_EXAMPLES.format("\n\n".join(cases)), FROM_MISTAKES.format("\n\n".join(mistakes))]

    plain = {"template": "{input}", "system": None, "shots": 0, "nearest_shots": 0, "max_new_tokens": LENGTH}
    free = dict.fromkeys(name for name in ("choices", "json_schema", "stop_strings") if name in run.settings[run.best])
    setting = resolve(run.settings[run.best] | plain | free | {"do_sample": False, "num_beams": 1}, run.resolver)
    outcomes = evaluator.outcomes([Task({"input": question}, setting) for question in questions], "Proposing")
    texts = [outcome.served.text.strip().partition("\n\n")[0].strip('"') for outcome in outcomes.values()]
    return list(dict.fromkeys(text for text in texts if text))


def _case(example: Example, fields: Sequence[str]) -> str:
    columns = example.columns | {"input": transcript(example.columns["input"])}
    input = "\n".join(str(columns[name])[:MOST_CHARACTERS] for name in fields)
    return f"Input: {input}\nRight output: {columns['references'][0][:MOST_CHARACTERS]}"
