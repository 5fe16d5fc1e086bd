"""What `tune` tries on a task, in order. The cheap changes that are likely to gain come first."""

import enum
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
from .instructing import ANSWER_PREFIX
from .lengths import Lengths
from .servable import REMOVABLE, Servable

MOST_SHOTS = 8
SHOT_TOKENS = 600  # in a prompt, since every request pays for them
LONG_SHARE = 0.9  # of the examples are shorter than the length by which shots are counted
MOST_CHARACTERS = 20_000  # of one example that are tokenised, to see how many fit
GREEDY = {"do_sample": False, "num_beams": 1}
THINKING_BUDGETS = (128, 512)  # tokens
WIDER_BUDGETS = (2048,)


class Start(enum.Enum):
    """The setting over which a stage lays its changes."""

    BASELINE = enum.auto()
    LEADER = enum.auto()
    BEST_WITHOUT_EXAMPLES = enum.auto()
    BEST_TO_CALIBRATE = enum.auto()


class Stage(NamedTuple):
    name: str
    start: Start
    changes: list[Setting]
    wider: list[Setting] = []  # further ones, for when there is time
    gains_quickly: bool = True  # so that it comes first under a budget that may not reach every stage
    takes_proposals: bool = False  # of instructions, from the model, when there is time


def stages_for(
    task: TaskType,
    servable: Servable,
    lengths: Lengths,
    tuning: Sequence[Example],
    pool_rows: int,
    templates: Collection[str],
) -> list[Stage]:
    """The stages for a task. `pool_rows` is the pool's size with the tuning examples added, or 0 if none were.

    `templates` hold the instructions.
    """
    backend = servable.backend
    baseline = dict(servable.baseline)
    greedy = {} if servable.why_not(GREEDY) else GREEDY  # some servers' models only sample
    longer: Setting = {}
    if lengths.own is not None and lengths.own <= min(lengths.answer, lengths.sufficient - 1):
        longer = {"max_new_tokens": lengths.sufficient}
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
    if lengths.own is not None and lengths.own > lengths.sufficient:
        decodings.append({"max_new_tokens": lengths.sufficient})

    stages = _reasoning_stages(task, backend, baseline, lengths, greedy | longer) if backend.profile.think_tags else []
    return [
        *stages,
        Stage("output constraint", Start.LEADER, first),
        Stage("instruction", Start.BEST_WITHOUT_EXAMPLES, instructions, gains_quickly=False, takes_proposals=True),
        Stage("calibration", Start.BEST_TO_CALIBRATE, calibrated, gains_quickly=False),
        Stage("few-shot examples", Start.LEADER, prompts, more_prompts),
        Stage("decoding", Start.LEADER, decodings, more_decodings, gains_quickly=False),
    ]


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
        """They keep the baseline's decoding mode, so that they share the start of its reasoning."""
        fitting = [size for size in sizes if lengths.own is None or size + lengths.sufficient < lengths.own]
        return with_and_without_constraint([{"thinking_budget": size} for size in fitting])

    switch = backend.thinking_switch()
    if switch is None:
        return []
    chat_options = baseline.get("chat_options", backend.profile.chat_options) or {}
    off = [plain | {"chat_options": {**chat_options, **switch}}] if switch else []
    if not is_switched_off(switch) or not backend.sees_chat_template:  # the switch may leave it reasoning
        off.append(plain | {"thinking_budget": 0})
    return [
        Stage("thinking off", Start.BASELINE, with_and_without_constraint(off)),
        Stage("thinking budget", Start.BASELINE, budgets(THINKING_BUDGETS), budgets(WIDER_BUDGETS)),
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
    count_tokens = backend.count_tokens
    lengths = []
    for example in sorted(tuning, key=lambda example: example.key)[:100]:
        columns = example.columns | {"input": transcript(example.columns["input"])}
        texts = [str(columns.get(name, ""))[:MOST_CHARACTERS] for name in profile.fields]
        lengths.append(count_tokens(" ".join([profile.template, *texts, *example.columns["references"][:1]])))
    groups = len({example.group for example in tuning})
    most = int(np.clip(SHOT_TOKENS // np.quantile(lengths, LONG_SHARE), 1, min(MOST_SHOTS, groups // 4)))

    start: dict[str, Any] = {**greedy, "shots": 0, "nearest_shots": 0}
    if has_no_turns(backend) and profile.template.endswith("}"):  # nothing would mark the end of the input
        start["template"] = profile.template + ANSWER_PREFIX

    def nearest(size: int) -> Setting:
        change = start | {"nearest_shots": size}
        return change | {"pool_rows": pool_rows} if pool_rows else change

    fixed = min(most, max(len(task.labels), 4))  # these are not scored, so more would use up a small set
    usual = [start | {"shots": fixed}, nearest(most)]
    sizes = sorted({1, max(most // 2, 1), 2 * most} - {most})
    return usual, [start | {"shots": 1}, *map(nearest, sizes)]
