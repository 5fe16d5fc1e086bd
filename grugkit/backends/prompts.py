"""From a setting and an example to what a handler is given."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..examples.columns import for_template
from ..serving.parameters import Setting
from ..serving.profile import Profile
from ..space import prompt_of


def prompted(profile: Profile, setting: Setting) -> Profile:
    """A worked example keeps only the columns that reach the prompt, since an export holds it."""
    changes = prompt_of(setting)
    shots = changes.pop("shots", profile.shots) or ()
    if isinstance(shots, int):
        raise ValueError(f"only a sweep can draw shots={shots} from examples; here, give the examples as a list")
    bare = profile.replace(**changes, shots=())
    kept = (*bare.fields, "reference", "references", "output")
    shots = [for_template(shot, bare.fields) for shot in shots]
    return bare.replace(shots=[{name: shot[name] for name in kept if name in shot} for shot in shots])


def template_fields(settings: Iterable[Mapping[str, Any]]) -> list[str]:
    """The columns beside `input` that any of the settings' own templates names."""
    templates = dict.fromkeys(setting["template"] for setting in settings if "template" in setting)
    return [name for template in templates for name in Profile(template=template).fields if name != "input"]


def as_example(given: Any) -> dict[str, Any]:
    """The columns of an example that asks this: a text, a conversation, or a dict of either with further fields."""
    example = dict(given) if isinstance(given, Mapping) else {"input": given}
    asked = example.pop("messages", None) or example.get("input", example.get("text", ""))
    return {**example, "input": asked if isinstance(asked, list) else str(asked)}


def given_for(example: Mapping[str, Any], profile: Profile) -> Any:
    """The `inputs` of a request to this profile's handler."""
    example = for_template(example, profile.fields)
    extra = {name: example.get(name) for name in profile.fields if name != "input"}
    if missing := [name for name in extra if name not in example]:
        columns = ", ".join(name for name in example if name != "references")
        raise ValueError(f"the template names {{{missing[0]}}}, and the examples have only these columns: {columns}")
    text, tools = example["input"], example.get("tools")
    if isinstance(text, str) and not tools and "text" in profile.accepts:
        return {"input": text, **extra} if extra else text
    if "messages" not in profile.accepts:
        raise ValueError("the profile's handler takes text, and this example holds messages or tools")
    messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
    return {"messages": messages, **({"tools": tools} if tools else {}), **extra}
