"""From a setting and an example to what a handler is given."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, cast

import pandas as pd

from ..examples.cells import plain
from ..examples.conversations import SYSTEM_COLUMNS, for_template
from ..examples.files.rows import plain_name
from ..examples.table import read_shot
from ..profiles.profile import DEFAULT, Profile
from ..serving import handler
from ..serving.handler import Setting
from ..serving.handler_features.bm25 import FewShotIndex
from ..space import prompt_of


def prompted(profile: Profile, setting: Setting) -> Profile:
    """The profile with the setting's prompt. An export holds the shots, so they keep only the columns they need."""
    changes = prompt_of(setting)
    if not changes:
        return profile
    pool_rows = changes.pop("pool_rows", len(profile.pool))
    if pool_rows < len(profile.pool):
        changes["pool"] = FewShotIndex(profile.pool[:pool_rows])
    shots = changes.pop("shots", profile.shots) or ()
    if isinstance(shots, int):
        raise ValueError(f"only a sweep can draw shots={shots} from examples; here, give the examples as a list")
    bare = profile.replace(**changes, shots=())
    kept = (*bare.fields, "reference", "references", "output")
    shots = [shot if shot in profile.shots else read_shot(shot) for shot in shots]
    shots = [for_template(shot, [*bare.fields, *system_columns(shot)]) for shot in shots]
    return bare.replace(shots=[{name: shot[name] for name in kept if name in shot} for shot in shots])


class IndexWithoutCopies(NamedTuple):
    """A few-shot index that never gives a copy of the input or its group, which would give the answer away."""

    pool: FewShotIndex

    def nearest(self, texts: Iterable[Any], fields: list[str], most: int) -> list[dict]:
        return self.pool.nearest(texts, fields, most, leave_out=True)


def pool_for(profile: Profile, is_measured: bool) -> Any:
    """Where a handler's config looks up the nearest shots."""
    if profile.pool and is_measured:
        return IndexWithoutCopies(cast(FewShotIndex, profile.pool))
    return profile.pool


def system_columns(shot: Mapping[str, Any]) -> list[str]:
    """A shot's columns that hold a system prompt. They are left out, since a prompt has only one."""
    return [name for name in shot if plain_name(name) in SYSTEM_COLUMNS]


def template_fields(settings: Iterable[Mapping[str, Any]]) -> list[str]:
    """The columns beside `input` that any of the settings' own templates names."""
    templates = dict.fromkeys(setting["template"] for setting in settings if "template" in setting)
    return [name for template in templates for name in Profile(template=template).fields if name != "input"]


def as_example(given: Any) -> dict[str, Any]:
    """The columns of an example that asks this: a text, a conversation, or a dict of either with further fields."""
    example = dict(given) if isinstance(given, Mapping) else {"input": given}
    question = example.pop("messages", None) or example.get("input", example.get("text", ""))
    if not isinstance(question, list):
        question = str(question)
    return {**example, "input": question}


def as_input(given: Any) -> Any:
    """What the user passed as one input, which may be a row of their examples, as a request would hold it."""
    if isinstance(given, pd.Series):
        given = plain(given.to_dict())
    if isinstance(given, Mapping) and isinstance(given.get("input"), list):
        given = {**given, "messages": given["input"]}
        del given["input"]
    return given


def prompt_columns(profile: Profile) -> list[str]:
    return [*(name for name in profile.fields if name != "input"), "tools"]


def given_for(example: Mapping[str, Any], profile: Mapping[str, Any], can_chat: bool = True) -> Any:
    """The `inputs` of a request to the handler that has this profile."""
    names = handler.template_fields(dict(profile))
    accepts = profile.get("accepts", DEFAULT.accepts)
    takes_turns = can_chat and profile.get("chat") is not False and "messages" in accepts
    example = for_template(example, names, takes_turns)
    for name in names:
        if name not in example:
            columns = ", ".join(column for column in example if column != "references")
            raise ValueError(f"the template names {{{name}}}, and the examples have only these columns: {columns}")
    fields = {name: example[name] for name in names if name != "input"}
    question = example["input"]
    tools = example.get("tools")
    if isinstance(question, str) and not tools and "text" in accepts:
        return {"input": question, **fields} if fields else question
    if "messages" not in accepts:
        raise ValueError("the profile's handler takes text, and this example holds messages or tools")
    if isinstance(question, str):
        question = [{"role": "user", "content": question}]
    given = {"messages": question}
    if tools:
        given["tools"] = tools
    return given | fields
