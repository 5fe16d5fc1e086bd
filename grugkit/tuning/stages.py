"""What `tune` tries on a task, in order. The cheap changes that are likely to gain come first."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends.backend import Backend
from ..backends.reasoning import is_switched_off
from ..examples.cells import transcript
from ..examples.sameness import Example
from ..profiles.parameters import OFF
from ..serving.handler import Setting
from ..tasks import TaskType
from .instructing import CUE
from .lengths import Lengths, token_counter
from .servable import REMOVABLE, Servable

MOST_SHOTS = 8
SHOT_TOKENS = 600  # in a prompt, since every request pays for them
LONG_SHARE = 0.9  # of the examples are shorter than the length by which shots are counted
MOST_CHARACTERS = 20_000  # of one example that are tokenised, to see how many fit
GREEDY = {"do_sample": False, "num_beams": 1}
THINKING_BUDGETS = (128, 512)  # tokens
WIDER_BUDGETS = (2048,)
FROM_THE_BASELINE = 0


class Stage(NamedTuple):
    name: str
    leaders: int  # how many of the best settings so far it starts from
    changes: list[Setting]  # each is laid over each of them
    wider: list[Setting]  # further ones, for when there is time


def stages_for(
    task: TaskType,
    servable: Servable,
    lengths: Lengths,
    tuning: Sequence[Example],
    pool_rows: int,
    templates: Collection[str],
) -> list[Stage]:
    """`pool_rows` is the size of the profile's pool with the tuning examples added, or 0 if none were.

    `templates` hold the instructions.
    """
    backend = servable.backend
    baseline = dict(servable.baseline)
    greedy = {} if servable.why_not(GREEDY) else GREEDY  # some servers' models only sample
    longer: Setting = {}
    if lengths.own is not None and lengths.own <= min(lengths.answer, lengths.ample - 1):
        longer = {"max_new_tokens": lengths.ample}
    constraints = _constraints(task, backend)
    first = [greedy, greedy | longer, *(greedy | longer | constraint for constraint in constraints)]

    def constrained(prompts: list[Setting]) -> list[Setting]:
        """A prompt meets its constraints in the same stage, so that it is read only once."""
        usable = [each for each in constraints if not servable.why_not(greedy | longer | each)]
        if not any("choices" in each for each in usable):
            usable.insert(0, {})
        return [prompt | longer | each for prompt in prompts for each in usable]

    instructions = constrained([greedy | {"template": template} for template in templates])
    calibrated = [greedy | longer | task.constraint | {"calibrate": True}] if "choices" in task.constraint else []
    prompts, more_prompts = map(constrained, _prompts(task, backend, tuning, pool_rows, greedy))
    decodings, more_decodings = task.decodings()
    served = backend.resolver.defaults | baseline
    decodings = [*decodings, *({name: OFF[name]} for name in REMOVABLE if served.get(name, OFF[name]) != OFF[name])]
    if lengths.own is not None and lengths.own > lengths.ample:
        decodings.append({"max_new_tokens": lengths.ample})

    stages = _reasoning_stages(task, backend, baseline, lengths, greedy | longer) if backend.profile.think_tags else []
    return [
        *stages,
        Stage("output constraint", 1, first, []),
        Stage("instruction", 1, instructions, []),
        Stage("calibration", 1, calibrated, []),
        Stage("few-shot examples", 1, prompts, more_prompts),
        Stage("decoding", 1, decodings, more_decodings),
    ]


def quickest_gains_first(stages: Sequence[Stage]) -> list[Stage]:
    """For a budget that may not reach them all. Few-shot examples are two prompts, and instructions four or more."""
    late = ("instruction", "calibration", "decoding")
    return sorted(stages, key=lambda stage: stage.name in late)


def has_no_turns(backend: Backend) -> bool:
    return backend.builds_prompts and (backend.profile.chat is False or backend.describe().chats is False)


def _reasoning_stages(
    task: TaskType, backend: Backend, baseline: Setting, lengths: Lengths, plain: Setting
) -> list[Stage]:
    def with_and_without_constraint(changes: list[Setting]) -> list[Setting]:
        if not task.constraint:
            return changes
        return [*(change | task.constraint for change in changes), *changes]

    def budgets(sizes: Sequence[int]) -> list[Setting]:
        """They keep the baseline's way of decoding, so that they share the start of its reasoning."""
        fitting = [size for size in sizes if lengths.own is None or size + lengths.ample < lengths.own]
        return with_and_without_constraint([{"thinking_budget": size} for size in fitting])

    switch = backend.thinking_switch()
    if switch is None:
        return []
    chat_options = baseline.get("chat_options", backend.profile.chat_options) or {}
    off = [plain | {"chat_options": {**chat_options, **switch}}] if switch else []
    if not is_switched_off(switch) or backend.describe().server:  # the switch may leave it reasoning
        off.append(plain | {"thinking_budget": 0})
    return [
        Stage("thinking off", FROM_THE_BASELINE, with_and_without_constraint(off), []),
        Stage("thinking budget", FROM_THE_BASELINE, budgets(THINKING_BUDGETS), budgets(WIDER_BUDGETS)),
    ]


def _constraints(task: TaskType, backend: Backend) -> list[Setting]:
    constraints = [task.constraint] if task.constraint else []
    line_stops = task.harmless(task.line_stops)
    if has_no_turns(backend) and not backend.resolver.seq2seq and line_stops and not backend.profile.stop:
        constraints.append({"stop_strings": line_stops[:1]})
    if task.sentence_stops():
        constraints.append({"stop_strings": task.sentence_stops()})
    return constraints


def _prompts(
    task: TaskType, backend: Backend, tuning: Sequence[Example], pool_rows: int, greedy: Setting
) -> tuple[list[Setting], list[Setting]]:
    if not task.references.tuning:
        return [], []
    profile = backend.profile
    count_tokens = token_counter(backend)
    lengths = []
    for example in sorted(tuning, key=lambda example: example.key)[:100]:
        columns = example.columns | {"input": transcript(example.columns["input"])}
        texts = [str(columns.get(name, ""))[:MOST_CHARACTERS] for name in profile.fields]
        lengths.append(count_tokens(" ".join([profile.template, *texts, *example.columns["references"][:1]])))
    units = len({example.unit for example in tuning})
    most = int(np.clip(SHOT_TOKENS // np.quantile(lengths, LONG_SHARE), 1, min(MOST_SHOTS, units // 4)))

    start: dict[str, Any] = {**greedy, "shots": 0, "nearest_shots": 0}
    if has_no_turns(backend) and profile.template.endswith(
        "}"
    ):  # nothing would tell the model that the input has ended
        start["template"] = profile.template + CUE

    def nearest(size: int) -> Setting:
        change = start | {"nearest_shots": size}
        return change | {"pool_rows": pool_rows} if pool_rows else change

    fixed = min(most, max(len(task.labels), 4))  # these are not scored, so more would use up a small set
    usual = [start | {"shots": fixed}, nearest(most)]
    sizes = sorted({1, max(most // 2, 1), 2 * most} - {most})
    return usual, [start | {"shots": 1}, *map(nearest, sizes)]
