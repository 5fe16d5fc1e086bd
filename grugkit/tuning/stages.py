"""What `tune` tries on a task: changes of the prompt, then of the answer's form, then of decoding."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends.backend import Backend
from ..examples.cells import transcript
from ..examples.sameness import Example
from ..serving.core import Setting
from .task import TaskType

MOST_SHOTS = 8
SHOT_TOKENS = 600  # in a prompt, since every request pays for them
GREEDY = {"do_sample": False, "num_beams": 1}
CUE = "\nAnswer:"


class Stage(NamedTuple):
    name: str
    leaders: int  # how many of the best settings so far it starts from
    changes: list[Setting]  # each is laid over each of them
    wider: list[Setting]  # further ones, for when there is time


def token_counter(backend: Backend) -> Callable[[str], int]:
    """A server's tokenizer cannot be asked, and few spend more than a token on three bytes."""
    tokenizer = getattr(backend, "tokenizer", None)
    if tokenizer is None:
        return lambda text: len(text.encode()) // 3 + 1
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def stages_for(task: TaskType, backend: Backend, tuning: Sequence[Example]) -> list[Stage]:
    profile = backend.profile
    has_no_turns = backend.builds_prompts and (profile.chat is False or backend.describe().chats is False)
    forms = [task.form] if task.form else []
    if has_no_turns and not backend.resolver.seq2seq and task.end_of_an_answer and not profile.stop:
        forms.append({"stop_strings": [task.end_of_an_answer]})
    if task.is_one_sentence:
        forms.append({"stop_strings": [".", "。", "\n"]})
    prompts, more_prompts = _prompts(task, backend, tuning, has_no_turns)
    return [
        Stage("prompt", 1, [GREEDY, *prompts], more_prompts),
        Stage("form", 3, forms, []),
        Stage("decoding", 1, *_decodings(task)),
    ]


def _prompts(
    task: TaskType, backend: Backend, tuning: Sequence[Example], has_no_turns: bool
) -> tuple[list[Setting], list[Setting]]:
    if not task.references:
        return [], []
    profile = backend.profile
    count_tokens = token_counter(backend)
    lengths = []
    for example in sorted(tuning, key=lambda example: example.key)[:100]:
        columns = example.columns | {"input": transcript(example.columns["input"])}
        texts = [str(columns.get(name, "")) for name in profile.fields]
        lengths.append(count_tokens(" ".join([profile.template, *texts, *example.columns["references"][:1]])))
    units = len({example.unit for example in tuning})
    most = int(np.clip(SHOT_TOKENS // np.mean(lengths), 1, min(MOST_SHOTS, units // 4)))

    start: dict[str, Any] = {**GREEDY, "shots": 0, "nearest_shots": 0}
    if has_no_turns and profile.template.endswith("}"):  # nothing would tell the model that the input has ended
        start["template"] = profile.template + CUE
    fixed = min(most, 4)  # these are not scored, so more would use up a small set
    usual = [start | {"shots": fixed}, start | {"nearest_shots": most}]
    sizes = sorted({1, max(most // 2, 1), 2 * most} - {most})
    return usual, [start | {"shots": 1}, *(start | {"nearest_shots": size} for size in sizes)]


def _decodings(task: TaskType) -> tuple[list[Setting], list[Setting]]:
    def beams(width: int, **more: Any) -> Setting:
        return {"do_sample": False, "num_beams": width, **more}

    def sampled(candidates: int, select: str) -> Setting:
        return {"do_sample": True, "num_beams": 1, "temperature": 0.5, "candidates": candidates, "select": select}

    if task.kind == "prose":
        usual = [beams(3), beams(1, repetition_penalty=1.1)]
        return usual, [
            beams(3, length_penalty=0.5),
            beams(5),
            beams(1, no_repeat_ngram_size=4),
            sampled(8, "consensus"),
        ]
    if task.kind == "numbers":
        return [beams(2)], [beams(4), sampled(5, "vote_number")]
    return [beams(3)], [beams(5), sampled(5, "vote")]
