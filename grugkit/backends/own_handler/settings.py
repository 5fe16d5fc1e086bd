"""Making the user's handler use a setting.

The values go into the request where the handler reads them. In any case they also override its call of `generate`.
"""

from typing import Any

from ... import space
from ...profiles.parameters import OFF
from ...serving.handler import Setting
from ...serving.handler_features.lengths import SAME_LENGTH
from ..description import Original
from .probing import ASKED, PROBES, ProbedHandler, active
from .wrapper import Overrides

ORIGINAL_NAME = "original_handler.py"
SIMPLE_TYPES = (bool, int, float, str, type(None))


def call_metadata_of(probed: ProbedHandler) -> dict[str, Any]:
    """What `Overrides` must know of the handler. It is plain data, since an export needs it too."""
    if probed.is_opaque:
        return {}
    forms = [form for form in (probed.form, probed.chat_form) if form]
    differing = {**defaults_for_long_inputs(probed), **defaults_for_chat(probed)}
    by_input = {name: probed.defaults[name] for name in differing}  # the handler is left to choose these

    keys = set()
    for form in forms:
        keys.update(form)
        if isinstance(form.get("inputs"), dict):
            keys.update(form["inputs"])

    call = probed.first.calls[probed.main_call]
    written = {name: value for name, value in call.keywords.items() if name in call.values}
    return {
        "call": len(probed.first.calls) + probed.main_call,
        "names": {name: probed.request_names.get(name) for name in PROBES},
        "written": {name: value for name, value in written.items() if type(value) in SIMPLE_TYPES},
        "by_input": by_input,
        "keys": sorted(keys),
    }


def defaults_for_long_inputs(probed: ProbedHandler) -> Setting:
    """The defaults that a longer input gets, where the handler computes them from each input."""
    return _other_defaults(probed, probed.probe_body(f"{ASKED}, and why " * 9))


def defaults_for_chat(probed: ProbedHandler) -> Setting:
    """The defaults that a conversation gets in place of a text's."""
    if not probed.chat_form:
        return {}
    return _other_defaults(probed, probed.body(form=probed.chat_form))


def _other_defaults(probed: ProbedHandler, body: Any) -> Setting:
    calls = probed.probe(body, real_step=False).calls
    if len(calls) != len(probed.first.calls):
        return {}
    other = calls[probed.main_call].effective()
    return {name: other.get(name) for name, value in probed.defaults.items() if other.get(name) != value}


def overrides_for(setting: Setting, metadata: dict[str, Any]) -> dict[str, Any]:
    """The data for `Overrides`. Every value is pinned, except today's value of one that depends on the input."""
    if not metadata:
        return {}
    pinned = {name: value for name, value in setting.items() if (name, value) not in metadata["by_input"].items()}
    for new, total in SAME_LENGTH.items():  # the handler's own way to give this length must not win
        if new in pinned:
            pinned[total] = None
        elif total in pinned:
            pinned[new] = None
    if pinned.get("min_p") == OFF["min_p"]:
        pinned["min_p"] = None
    copied = {name: metadata[name] for name in ("call", "names", "written", "keys")}
    return {"pinned": pinned, "samples": setting["do_sample"], **copied}


def request_parameters(probed: ProbedHandler, setting: Setting, own: Setting) -> Setting | None:
    """The request parameters that give `generate` exactly `setting`, or None. `own` is the handler's default."""

    def renamed(values: Setting) -> Setting:
        return {probed.request_names.get(name, name): value for name, value in values.items()}

    greedy = {}
    if not setting["do_sample"] and "temperature" in probed.request_names:
        greedy = {"temperature": 0.0}
    if active(setting) == active(own):
        if probed.is_opaque and "temperature" not in probed.defaults:
            return greedy  # an API that the handler forwards to may sample unless it is told not to
        return {}
    honoured = renamed({name: value for name, value in setting.items() if name not in probed.ignored})
    if probed.is_opaque:
        return honoured | greedy
    changed = renamed({name: value for name, value in setting.items() if value != own.get(name)})
    for parameters in (honoured, honoured | greedy, changed):
        seen = probed.effective_setting(parameters)
        if seen is not None and active(seen) == active(setting):
            return parameters
    return None


def check_overrides(probed: ProbedHandler, setting: Setting, metadata: dict[str, Any]) -> None:
    exchange = probed.probe(probed.body(), overrides=Overrides(overrides_for(setting, metadata), {}))
    if exchange.failure:
        raise ValueError(f"the handler fails under {space.describe(setting, setting)}: {exchange.failure}")


def wrapper_section(original: Original, setting: Setting) -> dict[str, Any]:
    """The part of a handler config that the wrapper reads."""
    kept = ("folder", "home", "temperature_samples", "for_sampling", "sample_request", "fields")
    return {
        "file": ORIGINAL_NAME,
        "parameters": original.requests[space.key(setting)] or original.earlier_parameters,
        "samples": setting["do_sample"],
        **{name: getattr(original, name) for name in kept},
        **overrides_for(setting, original.call_metadata),
    }
