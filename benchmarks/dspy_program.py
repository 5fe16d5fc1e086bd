"""Optimises a DSPy program for the task on stdin, and prints its held-out outputs. `with_dspy.py` runs it.

The program starts from the hand-written instruction, and has typed outputs, as DSPy's manual advises.
"""

import json
import os
import sys
import time
from typing import Any

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # it would fetch prices

import dspy
from gepa.utils import TimeoutStopCondition
from hand_written import INTENTS

SIGNATURES = {
    "snips_ratings": "request -> title: str | None, rating: int, out_of: int | None, unit: str | None",
    "banking_intents": f"request -> answer: Literal{INTENTS}",
}
VALIDATION_ROWS = 16


class LlamaServer(dspy.LM):
    """It takes a JSON schema, which DSPy cannot tell from the name of its model."""

    supports_response_schema = True
    supported_params = {"response_format", "temperature", "max_tokens"}


class Teacher(dspy.Predict):
    """BootstrapFewShot has no time limit of its own, so once the time is up every further example fails at once."""

    deadline = 0.0

    def forward(self, **inputs: Any) -> dspy.Prediction:
        if time.monotonic() > Teacher.deadline:
            raise TimeoutError
        return super().forward(**inputs)


def as_example(row: dict[str, Any]) -> dspy.Example:
    reference = row["references"][0]
    labels = json.loads(reference) if reference.startswith("{") else {"answer": reference}
    return dspy.Example(request=row["input"], **labels).with_inputs("request")


def score(example: dspy.Example, prediction: Any, trace: Any = None, *_: Any) -> float:
    """The share of the fields that are right. A few-shot example has to be wholly right."""
    labels = example.labels()
    share = sum(prediction.get(name) == value for name, value in labels.items()) / len(labels)
    return share if trace is None else float(share == 1)


def optimised(program: dspy.Module, task: dict[str, Any]) -> dspy.Module:
    examples = [as_example(row) for row in task["tuning"]]
    if task["optimiser"] == "BootstrapFewShot":
        optimiser = dspy.BootstrapFewShot(score, max_bootstrapped_demos=4, max_labeled_demos=8, max_errors=10**6)
        Teacher.deadline = time.monotonic() + 60 * task["minutes"]
        return optimiser.compile(program, teacher=Teacher(program.signature), trainset=examples)
    stop = {"stop_callbacks": [TimeoutStopCondition(60 * task["minutes"])]}
    reflecting = dspy.settings.lm.copy(temperature=1.0, max_tokens=200)
    optimiser = dspy.GEPA(
        score, max_metric_calls=10**6, reflection_lm=reflecting, gepa_kwargs=stop, num_threads=task["threads"]
    )
    return optimiser.compile(program, trainset=examples[VALIDATION_ROWS:], valset=examples[:VALIDATION_ROWS])


def as_text(prediction: Any) -> str:
    if prediction is None:  # DSPy could not read the reply
        return ""
    return str(prediction.answer) if "answer" in prediction else json.dumps(prediction.toDict())


def main() -> None:
    task = json.load(sys.stdin)
    options = {"api_base": f"{task['url']}/v1", "api_key": "unused", "cache": False, "model_type": "chat"}
    lm = LlamaServer("openai/model", temperature=0, max_tokens=160, **options)
    dspy.configure(lm=lm, adapter=dspy.JSONAdapter(), max_errors=10**6)
    start = time.perf_counter()
    program = optimised(dspy.Predict(dspy.Signature(SIGNATURES[task["set"]], task["instruction"])), task)
    seconds = time.perf_counter() - start
    predictions = program.batch([as_example(row) for row in task["held_out"]], task["threads"], max_errors=10**6)
    usage = [call["usage"]["prompt_tokens"] for call in lm.history[-len(predictions) :]]
    outputs = [as_text(prediction) for prediction in predictions]
    print(json.dumps({"outputs": outputs, "seconds": seconds, "prompt_tokens": sum(usage) / len(usage)}))


if __name__ == "__main__":
    main()
