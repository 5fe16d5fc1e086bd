"""Whether a server really applies a parameter. Most pass over a field that they do not know without a word."""

import json
from collections.abc import Callable, Sequence

from ...serving.parameters import Setting
from ...serving.profile import Profile
from . import servers
from .client import REFUSED, ServerError

PROMPT = "Go on with this list, word for word: red blue red blue red blue red blue"
GREEDY = {"temperature": 0, "max_new_tokens": 16, "repetition_penalty": 1.0}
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
}
# Two values that must give two texts.
OPPOSITES = {name: ({name: -2.0}, {name: 2.0}) for name in ("presence_penalty", "frequency_penalty")}
# A value that leaves a hot sample no choice but the greedy text.
COLLAPSES = {"top_k": 1, "top_p": 0.001, "min_p": 1.0}


def doubtful(kind: str, settings: Sequence[Setting], profile: Profile) -> list[tuple[str, Setting]]:
    """What only the server can say it takes, each with a setting to try: OpenAI's limits, and every schema."""
    beyond = {}
    if kind == "openai":
        beyond = {servers.beyond_openai(servers.translated(kind, each, profile)): each for each in settings}
    trials = [(reason, setting) for reason, setting in beyond.items() if reason]
    with_schema = [setting for setting in settings if setting.get("json_schema") is not None]
    by_schema = {json.dumps(setting["json_schema"]): setting for setting in with_schema}
    trials += [(f"the json_schema {schema:.80}", setting) for schema, setting in by_schema.items()]
    return trials


def constraints_in(settings: Sequence[Setting]) -> list[str]:
    """These are probed even where they do not vary, since only some routes of some servers know them."""
    return [name for name in ("thinking_budget", "json_schema") if any(s.get(name) is not None for s in settings)]


def ignores(name: str, ask: Callable[[Setting], str]) -> bool:
    """False also where no probe can tell, or the server refuses the probe's extreme value."""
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
