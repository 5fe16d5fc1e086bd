"""Going through the stages of `tune`, on more examples each time, for as long as there is time.

A setting ranks by the examples that it has run on first, so the run has a fair winner wherever time runs out.
"""

import contextlib
from collections.abc import Sequence

from ..evidence.gains import TuningGains
from ..evidence.rows import BASELINE
from ..evidence.run import calibration_key
from ..evidence.tuned_run import TunedRun
from ..serving.handler import Setting
from ..serving.handler_features.lengths import overlay
from ..space import resolve
from .calibrating import NothingToLearn
from .clock import Clock
from .evaluator import Evaluator
from .instructing import Layout
from .pacing import FIRST_PASS, Pace, TimeIsUp, examples_of, within_reach
from .proposing import SHOWN, proposed_instructions
from .pruning import leader_is_perfect, why_pointless
from .search import Batch, Proposer, search
from .servable import Servable, name_of, why_too_long
from .stages import Stage, Start, has_no_turns

SCREENED_PROMPTS = 7  # that are calibrated on a few groups, to see which is worth it
SCREENING_GROUPS = 24
LONGEST_REPEATED = 32  # tokens of an instruction that stands in every few-shot example
MORE_EXAMPLES = "more examples"  # the stage with which each later pass begins
LONGEST_CHECKED = 3  # examples, under each setting before it runs


class StagedSearch:
    """The proposer of `tune`. Each stage changes the leaders so far."""

    def __init__(self, run: TunedRun, evaluator: Evaluator, servable: Servable, clock: Clock, layout: Layout) -> None:
        self.run = run
        self.evaluator = evaluator
        self.servable = servable
        self.layout = layout
        self.pace = Pace(run, evaluator, clock)
        reachable = within_reach(run.examples, run.options.seed, clock)
        self.longest = sorted(reachable, key=lambda example: -len(str(example.columns)))[:LONGEST_CHECKED]
        self.included: dict[int, str] = {}  # for each setting, the name of the change that made it
        self.skipped: dict[str, str] = {}  # by a change's name, the reason

    def search(self, stages: Sequence[Stage]) -> None:
        """Run the stages. This leaves the run with a winner, and with only the examples that there was time for."""
        run = self.run
        self.pace.planned += min(len(self.pace.tuning), FIRST_PASS) * (1 + sum(len(stage.changes) for stage in stages))
        self.run.unfinished = [stage.name for stage in stages if stage.changes]
        self.evaluator.on_work = self.pace.on_work
        with contextlib.suppress(TimeIsUp):
            search(run, self.evaluator, self._propose(stages), race=True)
        ran = {row["id"] for row in run.rows}
        run.set_examples([example for example in examples_of(self.pace.tuning) if example.id in ran])
        run.drop_settings_without_rows()
        self._sum_up()
        run.set_examples(run.examples + self.pace.judge_in_time())
        self.evaluator.on_work = lambda: None

    def notes(self) -> list[str]:
        """What ran, and what did not and why."""
        tried = dict.fromkeys(name for number, name in self.included.items() if number < len(self.run.settings))
        notes = [f"It tried {', '.join(tried) or 'only the baseline'}."]
        notes += [f"It did not try {name}: {reason}" for name, reason in self.skipped.items() if name not in tried]
        metric = self.run.metrics[0]
        if metric.corpus:
            notes.append(
                f"It dropped no setting early, since a race needs a score for each example, unlike {metric.name}."
            )
        return notes

    def _propose(self, stages: Sequence[Stage]) -> Proposer:
        for number, groups in enumerate(self.pace.pass_sizes()):
            self.run.set_examples(examples_of(self.pace.tuning[:groups]))
            if number:
                yield from self._batch(MORE_EXAMPLES, self._leaders(3))
            in_order = list(stages)
            if not number and self.pace.clock.has_budget:
                in_order.sort(key=lambda stage: not stage.gains_quickly)
            for stage in in_order:
                numbers = self._settings_for(stage, is_wide=groups > FIRST_PASS)
                if numbers or not self.run.rows:
                    yield from self._batch(stage.name, numbers)
                if stage.name in self.run.unfinished:
                    self.run.unfinished.remove(stage.name)

    def _settings_for(self, stage: Stage, is_wide: bool) -> list[int]:
        """Add the stage's settings that are worth trying to the run, and return their numbers."""
        changes = stage.changes + stage.wider * is_wide
        if not changes:
            return []
        starts = self._starts(stage)
        if stage.takes_proposals and is_wide:
            changes += self._proposed(changes[0])
        tried = [self._include(start, change) for start in starts for change in changes]
        return [number for number in dict.fromkeys(tried) if number is not None]

    def _starts(self, stage: Stage) -> list[int]:
        if stage.start is Start.BASELINE:
            return [BASELINE]
        if stage.start is Start.BEST_TO_CALIBRATE:
            return self._to_calibrate(stage.changes[0])
        if stage.start is Start.BEST_WITHOUT_EXAMPLES:
            return self._without_examples()[:1] or self._leaders(1)
        return self._leaders(1)

    def _without_examples(self) -> list[int]:
        """The settings that need none of the user's examples, the best first."""
        settings = self.run.settings
        return [number for number in self._leaders(len(settings)) if not self.run.rows_picked(settings[number])]

    def _proposed(self, like: Setting) -> list[Setting]:
        """Changes such as this one, with instructions that a chat model writes. It is asked once."""
        backend = self.evaluator.backend
        if self.run.proposed or leader_is_perfect(self.run) or not backend.builds_prompts or has_no_turns(backend):
            return []
        try:
            texts = proposed_instructions(self.run, self.evaluator)
        except ValueError as error:  # such as a question that is too long for it
            self.skipped.setdefault("instructions that the model proposes", str(error))
            return []
        for number, text in enumerate(texts, 1):
            templates = self.layout.templates(f"proposed instruction {number}", text)
            self.run.names.setdefault("template", {}).update(templates)
            self.run.proposed |= dict.fromkeys(templates.values(), SHOWN)
        return [like | {"template": template} for template in self.run.proposed]

    def _to_calibrate(self, change: Setting) -> list[int]:
        """The setting without examples whose prompt calibrates best. Its uncalibrated score says little of that."""
        run = self.run
        ranked = self._without_examples()
        if not ranked or leader_is_perfect(self.run) or self.servable.why_not(change):
            return ranked[:1]
        self.pace.stage = "Calibration"
        if not self.evaluator.to_fit_on:
            self.pace.choose_what_to_fit_on()
            self.pace.planned += SCREENED_PROMPTS * SCREENING_GROUPS
        few = examples_of(self.pace.tuning[: min(SCREENING_GROUPS, len(self.evaluator.to_fit_on or ()))])
        losses: dict[int, float] = {}
        screened: set[str] = set()
        for number in ranked:
            setting = resolve(self._changed(run.settings[number], change), run.resolver)
            key = calibration_key(setting)
            if key in screened or len(screened) == SCREENED_PROMPTS:
                continue
            if why_too_long(self.evaluator.backend, run, setting, self.longest):
                continue
            screened.add(key)
            try:
                losses[number] = self.evaluator.fit_calibration(run, few, setting).loss
            except NothingToLearn as error:
                self.skipped.setdefault("calibration", f"{error}.")
                return []
        return sorted(losses, key=losses.__getitem__)[:1] or ranked[:1]

    def _changed(self, start: Setting, change: Setting) -> Setting:
        """Apply a change. That switches calibration off, and few-shot examples keep only a short instruction."""
        values = overlay(start, {"calibrate": False, **change} if start.get("calibrate") else change)
        template = start.get("template")
        own_template = self.run.settings[BASELINE].get("template")
        has_examples = change.get("shots") or change.get("nearest_shots")
        if not has_examples or template == own_template:
            return values
        if self.evaluator.backend.count_tokens(str(template)) <= LONGEST_REPEATED:
            return values | {"template": template}
        return values | {"template": change.get("template", own_template)}

    def _include(self, start: int, change: Setting) -> int | None:
        """The number of the changed setting, or None if it is not to be tried."""
        run = self.run
        values = self._changed(run.settings[start], change)
        changed = {name: value for name, value in values.items() if value != run.settings[BASELINE].get(name)}
        reason = why_pointless(run, start, change, values) or self.servable.why_not(changed)
        if not reason:
            setting = resolve(values, run.resolver)
            reason = why_too_long(self.evaluator.backend, run, setting, self.longest)
        if reason:
            self.skipped.setdefault(name_of(change), reason)
            return None
        is_new = run.number_of(setting) is None
        number = run.include(setting)
        if is_new:
            self.included[number] = name_of(change)
        return None if number == start else number

    def _leaders(self, most: int) -> list[int]:
        if not self.run.rows:
            return [BASELINE]
        return self.run.table["setting"].tolist()[:most]

    def _batch(self, name: str, numbers: list[int]) -> Proposer:
        """Propose a stage's settings, and then record the leader, also if time runs out on the way."""
        self.pace.stage = name.capitalize()
        self.pace.on_work()
        self.run.stages.append({"name": name, "before": self._leaders(1)[0]})
        try:
            yield Batch(self.pace.stage, numbers)
        finally:
            self.run.stages[-1]["leader"] = self._leaders(1)[0]

    def _sum_up(self) -> None:
        """Each stage's gain over the leader before it. A later pass is listed only where it changed the leader."""
        gain = TuningGains(self.run, self.run.metrics[0])
        stages: list[dict] = []
        for stage in self.run.stages:
            listed = [each["name"] for each in stages]
            is_first = stage["name"] not in (MORE_EXAMPLES, *self.run.unfinished, *listed)
            if is_first or stage["leader"] != stage["before"]:
                stages.append(stage | {"gain": gain(stage["leader"], over=stage["before"])})
        self.run.stages = stages
