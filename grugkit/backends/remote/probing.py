"""What a few short requests show of a server: which model it holds, and whether it really applies a parameter."""

import contextlib
import re
from collections.abc import Callable, Sequence

from ...serving.handler import Setting
from ...space import OUTPUT_CONSTRAINTS, varying
from .client import REFUSED, ServerError

PROMPT = "Go on with this list, word for word: red blue red blue red blue red blue"
FEWEST_TOKENS = 16  # that every server allows as a limit
GREEDY = {"temperature": 0, "max_new_tokens": FEWEST_TOKENS, "repetition_penalty": 1.0}
HOT = {**GREEDY, "temperature": 2.0}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
# A value that must change the greedy text, where an honest server gets it.
CHANGES: dict[str, Setting] = {
    "temperature": HOT,
    "max_new_tokens": {"max_new_tokens": 1},
    "repetition_penalty": {"repetition_penalty": 0.05},
    "no_repeat_ngram_size": {"no_repeat_ngram_size": 1},
    "thinking_budget": {"thinking_budget": 0},
    "json_schema": {"json_schema": SCHEMA},
    "choices": {"choices": ["seven"]},
}
# Two values that must give two texts.
OPPOSITES = {name: ({name: -2.0}, {name: 2.0}) for name in ("presence_penalty", "frequency_penalty")}
# A value that leaves a hot sample no choice but the greedy text.
COLLAPSES = {"top_k": 1, "top_p": 0.001, "min_p": 1.0}


def ignored(settings: Sequence[Setting], ask: Callable[[Setting], str]) -> list[str]:
    """The parameters that the server ignores. Most servers drop an unknown field silently.

    A budget and an output constraint are probed even where they do not vary, since only some servers know them.
    """
    names = ["temperature" if name == "do_sample" else name for name in varying(settings)]
    names += [
        name
        for name in ("thinking_budget", *OUTPUT_CONSTRAINTS)
        if any(each.get(name) is not None for each in settings)
    ]
    answers: dict[str, str] = {}

    def ask_once(values: Setting) -> str:
        if repr(values) not in answers:
            answers[repr(values)] = ask(values)
        return answers[repr(values)]

    return [name for name in dict.fromkeys(names) if ignores(name, ask_once)]


def ignores(name: str, ask: Callable[[Setting], str]) -> bool:
    """Whether probes show that the server ignores a parameter. False if none can tell, or one is refused."""
    try:
        if not ask(GREEDY).strip():
            return False
        if name in COLLAPSES:
            return ask({**HOT, name: COLLAPSES[name]}) != ask(GREEDY)
        if name in CHANGES:
            return ask(GREEDY) == ask(GREEDY | CHANGES[name])
        if name in OPPOSITES:
            first, second = OPPOSITES[name]
            return ask(GREEDY | first) == ask(GREEDY | second)
    except ServerError as error:
        if error.status not in REFUSED:
            raise
    return False


def steady_answer(ask: Callable[[Setting], str]) -> list[str]:
    """The short greedy answer that two of three requests agree on, as a list of one text or of none."""
    short = {**GREEDY, "max_new_tokens": 8}
    answers = []
    try:
        for _ in range(3):
            answer = ask(short)
            if answer in answers:
                return [answer]
            answers.append(answer)
    except ServerError as error:
        if error.status not in REFUSED or not re.search("temperature|below minimum", error.reply):
            raise
        with contextlib.suppress(ServerError):  # a refusal teaches the back end what to leave out
            ask(GREEDY)
        ask(GREEDY | {"temperature": 1.0})  # OpenAI's reasoning models take no other
    return []


def on_a_change(now: list[str], before: list[str], same_model: bool) -> str:
    difference = (
        f"The server answers the prompt that identifies it with {_quoted(now)}, and the store's generations "
        f"come from when it answered with {_quoted(before)}."
    )
    if same_model:
        return f"{difference} They are reused, as same_model=True asks."
    return (
        f"{difference} Its weights may have changed, so this sweep cannot resume from them. If it is the same "
        "model, connect with same_model=True (--same-model)."
    )


def _quoted(answer: list[str]) -> str:
    if not answer:
        return "a different text each time"
    return repr(answer[0])
