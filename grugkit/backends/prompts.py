"""The profile that serves a setting's prompt."""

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
