"""Checking a space, and expanding it into distinct complete settings."""

import itertools
import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..common.messages import suggestion
from ..profiles.parameters import OWN_TOKENS, PARAMETERS, is_active
from ..profiles.profile import USUAL_THINK_TAGS, Profile
from ..profiles.resolver import Resolver
from ..profiles.schemas import check_binds
from ..profiles.values import coerce_change, with_implied_values
from ..serving.handler import Setting
from ..serving.handler_features.client_formats import clamp
from .names import NAMED_AXES, as_axis, comparable
from .prompts import PROMPT_AXES, checked_value, decoding_of, own_value, prompt_of

MAX_SETTINGS = 10_000
Grid = dict[str, Any]  # a list of values, or a Range, for each parameter
Space = Mapping[str, Any] | Sequence[Mapping[str, Any]]
STOP_NAMES = {"stop": "stop_strings", "stop_sequences": "stop_strings"}  # as clients send them
INSTEAD = {"seed": "seed=", "num_return_sequences": "samples="}


@dataclass(frozen=True)
class Range:
    """In a space, stands for any number from `low` to `high`. The sweep searches it, and needs `trials=` for that.

        gk.sweep(model, examples, {"temperature": gk.Range(0.2, 1.2)}, metric="rougeL", trials=24)

    The numbers are whole if the parameter is. With `log=True`, the search is on a logarithmic scale.
    """

    low: float
    high: float
    log: bool = False


def checked(values: Mapping[str, Any], resolver: Resolver) -> Setting:
    """Check that every name is a parameter which may take its value, and convert the values to their types."""
    if not isinstance(values, Mapping):
        raise TypeError(f"a setting must be a dict such as {{'num_beams': 2}}, got {values!r:.80}")
    profile = resolver.profile
    changes = {}
    for name, value in values.items():
        name = _own_name(name, profile)
        if name in INSTEAD:
            raise ValueError(f"{name} is no part of a setting; pass {INSTEAD[name]} to sweep")
        if name in PROMPT_AXES:
            changes[name] = checked_value(name, value)
            continue
        if name not in PARAMETERS:
            hint = suggestion(name, [*PARAMETERS, *PROMPT_AXES])
            raise ValueError(f"{name!r} is not a generation parameter that a handler config can hold{hint}")
        value = coerce_change(name, value)
        changes[name] = value
        if name in profile.clamps and value is not None and clamp(value, *profile.clamps[name]) != value:
            raise ValueError(
                f"{name}={value} is outside the profile's clamps, {profile.clamps[name]}; widen them or keep within"
            )
    profile.check_budget(changes)
    check_binds(changes.get("json_schema"))
    for name, value in with_implied(changes).items():
        is_locked = name in profile.locked or (name in OWN_TOKENS and getattr(profile, name) is not None)
        if is_locked and value != profile.locked.get(name):
            unlock = "locked={}" if name in profile.locked else f"{name}=None"
            raise ValueError(
                f"the profile locks {name}, and {dict(values)} would change it; "
                f"to unlock it, use model.with_profile(model.profile.replace({unlock}))"
            )
    return changes


def _own_name(name: str, profile: Profile) -> str:
    """The parameter that a name stands for, which may be any alias that a request can use."""
    return profile.aliases.get(name) or STOP_NAMES.get(name, name)


def with_implied(point: Setting) -> Setting:
    """Add the decoding mode that a point implies. Unlike in a request, `num_beams=1` alone means greedy."""
    changes = with_implied_values(point)
    if point.get("num_beams") is not None:
        return {"do_sample": False, **changes}
    return changes


def check_values(space: Sequence[Grid], profile: Profile) -> None:
    """Run the checks on a space that need no model."""
    may_reason = profile.replace(think_tags=profile.think_tags or USUAL_THINK_TAGS)  # only the model can tell
    resolver = Resolver(may_reason, {}, seq2seq=False)
    for grid in space:
        for name, axis in grid.items():
            values = [axis.low, axis.high] if isinstance(axis, Range) else axis
            for value in values:
                checked({name: value}, resolver)


def resolve(values: Mapping[str, Any], resolver: Resolver) -> Setting:
    """The complete setting for one point of a space."""
    return _complete(checked(values, resolver), resolver)


def _complete(point: Setting, resolver: Resolver) -> Setting:
    """Fill in a point's defaults. It keeps the baseline's prompt axes, and any that differ from the profile."""
    prompt = prompt_of(resolver.baseline)
    for axis, value in prompt_of(point).items():
        if axis in prompt or value != own_value(axis, resolver.profile):
            prompt[axis] = value
    decoding = resolver.setting(with_implied(decoding_of(point)))
    check_binds(decoding.get("json_schema"))  # which may be the profile's
    return prompt_of(prompt) | decoding_of(decoding)


def with_baseline(own: Resolver, baseline: Mapping[str, Any], space: Sequence[Grid] = ()) -> Resolver:
    """The resolver for a sweep of this space, whose baseline holds each prompt axis that the space names."""
    given = with_implied(checked(baseline, own))
    swept = [axis for axis in PROMPT_AXES if any(axis in grid for grid in space)]
    from_profile = {axis: own_value(axis, own.profile) for axis in swept if axis not in given}
    return Resolver(own.profile, own.configured, own.seq2seq, from_profile | given)


def in_order(setting: Setting) -> Setting:
    """The setting in a form to compare or to hash, in which the order of a schema counts."""
    if "json_schema" not in setting:
        return setting
    return {name: comparable(name, value) for name, value in setting.items()}


def key(setting: Setting) -> str:
    return json.dumps(in_order(setting), sort_keys=True)


def grids(space: Space, max_settings: int = MAX_SETTINGS) -> list[Grid]:
    """The space as a list of grids. A space that is too large is refused before any of it is built."""
    given = [space] if isinstance(space, Mapping) else space
    if not isinstance(given, list | tuple) or not all(isinstance(grid, Mapping) for grid in given):
        raise TypeError(f"space must be a dict of lists, or a list of such dicts, got {space!r:.80}")
    result = [{name: _axis(name, values) for name, values in grid.items()} for grid in given]
    size = sum(math.prod(len(axis) for axis in grid.values() if not isinstance(axis, Range)) for grid in result)
    if size > max_settings:
        raise ValueError(
            f"the space has {size:,} settings, over the limit of {max_settings:,} (max_settings=); "
            "list fewer values, or search ranges with gk.Range and trials="
        )
    return result


def _axis(name: str, values: Any) -> Any:
    if isinstance(values, Range):
        return values
    if name in NAMED_AXES:
        values = as_axis(name, values)
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        return [values]
    if not isinstance(values, Collection):
        raise TypeError(f"the values of {name} must be a list, got {values!r:.80}")
    if len(values) == 0:
        raise ValueError(f"{name} has no values in the space; give it one, or leave it out")
    return values


class Plan(NamedTuple):
    """The distinct settings of a space. The baseline is number 0."""

    settings: tuple[Setting, ...]
    merged: int  # points of the space that repeat another
    inactive: tuple[str, ...]  # axes that have no effect anywhere


def plan(space: Sequence[Grid], resolver: Resolver) -> Plan:
    settings = []
    active = set()
    for grid in space:
        for values in itertools.product(*grid.values()):
            point = checked(dict(zip(grid, values, strict=True)), resolver)
            setting = _complete(point, resolver)
            settings.append(setting)
            active |= {name for name, value in point.items() if has_effect(name, value, setting)}
    named = dict.fromkeys(_own_name(name, resolver.profile) for grid in space for name in grid)
    distinct = {key(setting): setting for setting in [_complete({}, resolver), *settings]}
    merged = len(settings) - len(set(map(key, settings)))
    return Plan(tuple(distinct.values()), merged, tuple(name for name in named if name not in active))


def has_effect(name: str, value: Any, setting: Setting) -> bool:
    return is_active(name, setting) or (name == "temperature" and value in (0, None))


def default_space(resolver: Resolver) -> list[Grid]:
    """Beams, temperature and the repetition penalty, at usual values and the baseline's own, less what is locked."""
    baseline = resolver.setting({})
    profile = resolver.profile

    def axis(name: str, *usual: float) -> Grid:
        if name in profile.locked:
            return {}
        low, high = profile.clamps.get(name, (None, None))
        values = {clamp(value, low, high) for value in (*usual, baseline.get(name, usual[0]))}
        return {name: sorted(values)}

    space = []
    if profile.locked.get("do_sample") is not True:
        space.append({"do_sample": [False], **axis("num_beams", 1, 2, 4), **axis("repetition_penalty", 1.0, 1.1, 1.2)})
    if profile.locked.get("do_sample") is not False and profile.locked.get("num_beams", 1) == 1:
        space.append(
            {"do_sample": [True], **axis("temperature", 0.3, 0.7, 1.0), **axis("repetition_penalty", 1.0, 1.1)}
        )
    return space
