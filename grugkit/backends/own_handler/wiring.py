"""How a setting is brought about: through the request where the handler reads it, and by an overlay in any case."""

from typing import Any

from ... import space
from ...serving.parameters import OFF, SAME_LENGTH, Setting
from .probing import ASKED, PROBES, OwnHandler, active
from .wrapper import Overlay


def facts(probed: OwnHandler) -> dict[str, Any]:
    """What an overlay must know of the handler. It is plain data, since an export needs it too."""
    if probed.opaque:
        return {}
    call = probed.first.calls[probed.main]
    bodies = [probed.asking(f"{ASKED}, and why " * 9), *(probed.body(form=f) for f in [probed.chat_form] if f)]
    made = [probed.probe(body, really=False).calls for body in bodies]
    others = [calls[probed.main].effective() for calls in made if len(calls) == len(probed.first.calls)]
    parts = [part for form in (probed.form, probed.chat_form or {}) for part in (form, form.get("inputs"))]
    plain = (bool, int, float, str, type(None))
    return {
        "call": len(probed.first.calls) + probed.main,
        "names": {name: probed.wire_names.get(name) for name in PROBES},
        "written": {
            name: value for name, value in call.keywords.items() if name in call.values and type(value) in plain
        },
        "by_input": {
            name: value for name, value in probed.defaults.items() if any(o.get(name) != value for o in others)
        },
        "keys": sorted({key for part in parts if isinstance(part, dict) for key in part}),
    }


def laid(setting: Setting, known: dict[str, Any]) -> dict[str, Any]:
    """Every value of the setting is pinned, but for today's value of one that follows the input."""
    if not known:
        return {}
    pinned = {name: value for name, value in setting.items() if (name, value) not in known["by_input"].items()}
    for new, total in SAME_LENGTH.items():
        pinned |= {total: None} if new in pinned else {new: None} if total in pinned else {}
    pinned |= {"min_p": None} if pinned.get("min_p") == OFF["min_p"] else {}
    return {
        "pinned": pinned,
        "samples": setting["do_sample"],
        **{n: known[n] for n in ("call", "names", "written", "keys")},
    }


def by_request(probed: OwnHandler, setting: Setting, own: Setting) -> Setting | None:
    """Request parameters under which exactly `setting` reaches `generate`, if there are any. `own` needs none."""
    whole = {probed.wire_names.get(n, n): value for n, value in setting.items() if n not in probed.ignored}
    cold = {"temperature": 0.0} if not setting["do_sample"] and "temperature" in probed.wire_names else {}
    if active(setting) == active(own):  # an API that the handler forwards to may sample unless it is told not to
        return cold if probed.opaque and "temperature" not in probed.defaults else {}
    if probed.opaque:
        return whole | cold
    changed = {probed.wire_names.get(n, n): value for n, value in setting.items() if value != own.get(n)}
    for parameters in (whole, whole | cold, changed):
        if (seen := probed.reaching(parameters)) is not None and active(seen) == active(setting):
            return parameters
    return None


def check_overlay(probed: OwnHandler, setting: Setting, known: dict[str, Any]) -> None:
    exchange = probed.probe(probed.body(), overlay=Overlay(laid(setting, known), {}))
    if exchange.failure:
        raise ValueError(f"the handler fails under {space.describe(setting, setting)}: {exchange.failure}")
