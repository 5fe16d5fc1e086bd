"""Going through the stages of `tune`, on more examples each time, for as long as there is time.

A setting ranks by the examples that it has run on first, so the run has a fair winner wherever time runs out.
"""

import contextlib
from collections.abc import Iterator, Sequence

from ..evidence.gains import TuningGains
from ..evidence.rows import BASELINE
from ..evidence.run import Run, calibration_key
from ..evidence.tune_record import TuneRecord
from ..evidence.verdict import FEWEST_UNITS
from ..examples.sameness import Example
from ..examples.splits import HOLDOUT, TUNING
from ..serving.handler import Setting
from ..serving.handler_features.lengths import overlay
from ..space import OUTPUT_CONSTRAINTS, PROMPT_AXES, resolve
from .calibrating import NothingToLearn
from .clock import Clock
from .evaluator import Evaluator
from .instructing import Layout
from .proposing import SHOWN, proposed_instructions
from .racing import FIRST_ROUND, shuffled_units
from .search import Batch, Proposer, search
from .servable import Servable, name_of, why_too_long
from .stages import Stage, Start, has_no_turns

FIRST_PASS = 36  # tuning units. Without a budget there is no other pass.
GROWTH = 2.25  # of the units, in each further pass
HELD_OUT_UNITS = 200  # without a budget
VERDICT_SHARE = 0.4  # the most of a budget that is kept back
CAUTION = 1.3  # on the forecast of the verdict's time
SCREENED_PROMPTS = 7  # that are calibrated on a few units, to see which is worth it
SCREENING_UNITS = 24
FITTED_UNITS = 150  # that `calibrate` learns from, without a budget
FITTING_SHARE = 0.25  # the most of a budget that it takes
LONGEST_REPEATED = 32  # tokens of an instruction that stands in every few-shot example
MORE_EXAMPLES = "more examples"  # the stage with which each later pass begins
LONGEST_CHECKED = 3  # examples, under each setting before it runs


class TimeIsUp(Exception):
    """Stops the generations that are under way. Those that have finished are stored."""


def within_reach(examples: Sequence[Example], seed: int, clock: Clock) -> list[Example]:
    """Those that a search may come to score."""
    if clock.has_budget:
        return list(examples)
    tuning, held_out = _units_of(examples, seed)
    return _examples(tuning[:FIRST_PASS] + held_out[:HELD_OUT_UNITS])


class StagedSearch:
    def __init__(
        self, run: Run, record: TuneRecord, evaluator: Evaluator, servable: Servable, clock: Clock, layout: Layout
    ) -> None:
        self.layout = layout
        self.run = run
        self.record = record
        self.evaluator = evaluator
        self.servable = servable
        self.clock = clock
        self.tuning, self.held_out = _units_of(run.examples, run.options.seed)
        reachable = within_reach(run.examples, run.options.seed, clock)
        self.longest = sorted(reachable, key=lambda example: -len(str(example.columns)))[:LONGEST_CHECKED]
        self.began = clock.spent
        self.stage = ""
        self.planned = 2 * min(len(self.held_out), HELD_OUT_UNITS)  # generations, for the bar
        self.is_judging = False
        self.included: dict[int, str] = {}  # for each setting, the name of the change that made it
        self.skipped: dict[str, str] = {}  # by a change's name, the reason

    def search(self, stages: Sequence[Stage]) -> None:
        """Leaves the run with a winner, and with only the examples that there was time for."""
        run = self.run
        self.planned += min(len(self.tuning), FIRST_PASS) * (1 + sum(len(stage.changes) for stage in stages))
        self.record.unfinished = [stage.name for stage in stages if stage.changes]
        self.evaluator.on_work = self._on_work
        with contextlib.suppress(TimeIsUp):
            search(run, self.evaluator, self._propose(stages), race=True)
        ran = {row["id"] for row in run.rows}
        run.set_examples([example for example in _examples(self.tuning) if example.id in ran])
        run.drop_settings_without_rows()
        self._sum_up()
        run.set_examples(run.examples + self._judged_in_time())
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

    def _pass_sizes(self) -> Iterator[int]:
        if self.clock.has_budget:  # so that a small one reaches every stage
            yield FIRST_ROUND
        units = FIRST_PASS
        yield units
        while self.clock.has_budget:
            units = int(units * GROWTH)
            yield units
            if units >= len(self.tuning):
                return

    def _propose(self, stages: Sequence[Stage]) -> Proposer:
        for number, units in enumerate(self._pass_sizes()):
            self.run.set_examples(_examples(self.tuning[:units]))
            if number:
                yield from self._batch(MORE_EXAMPLES, self._leaders(3))
            in_order = list(stages)
            if not number and self.clock.has_budget:
                in_order.sort(key=lambda stage: not stage.gains_quickly)
            for stage in in_order:
                numbers = self._settings_for(stage, is_wide=units > FIRST_PASS)
                if numbers or not self.run.rows:
                    yield from self._batch(stage.name, numbers)
                if stage.name in self.record.unfinished:
                    self.record.unfinished.remove(stage.name)

    def _settings_for(self, stage: Stage, is_wide: bool) -> list[int]:
        """The numbers of those that are worth trying, which the run then holds."""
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
        if self.record.proposed or self._leader_is_perfect() or not backend.builds_prompts or has_no_turns(backend):
            return []
        try:
            texts = proposed_instructions(self.run, self.evaluator)
        except ValueError as error:  # such as a question that is too long for it
            self.skipped.setdefault("instructions that the model proposes", str(error))
            return []
        for number, text in enumerate(texts, 1):
            templates = self.layout.templates(f"proposed instruction {number}", text)
            self.run.names.setdefault("template", {}).update(templates)
            self.record.proposed |= dict.fromkeys(templates.values(), SHOWN)
        return [like | {"template": template} for template in self.record.proposed]

    def _to_calibrate(self, change: Setting) -> list[int]:
        """The setting without examples whose prompt calibrates best. Its uncalibrated score says little of that."""
        run = self.run
        ranked = self._without_examples()
        if not ranked or self._leader_is_perfect() or self.servable.why_not(change):
            return ranked[:1]
        self.stage = "Calibration"
        self._choose_what_to_fit_on()
        few = _examples(self.tuning[: min(SCREENING_UNITS, len(self.evaluator.to_fit_on or ()))])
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

    def _choose_what_to_fit_on(self) -> None:
        """Once, so that a calibrated setting's rows all come from the same fit."""
        if self.evaluator.to_fit_on:
            return
        units = FITTED_UNITS
        if self.clock.has_budget and self.evaluator.generated:
            per_second = len(self.evaluator.generated) / max(self.clock.spent - self.began, 1)
            affordable = FITTING_SHARE * self.clock.seconds * per_second / 2  # it takes as long as two generations
            units = max(int(affordable), FIRST_ROUND)
        self.evaluator.to_fit_on = _examples(self.tuning[:units])
        self.planned += len(self.evaluator.to_fit_on) + SCREENED_PROMPTS * SCREENING_UNITS

    def _changed(self, start: Setting, change: Setting) -> Setting:
        """A change of a calibrated setting is not calibrated. Few-shot examples keep only a short instruction."""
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
        reason = self._why_pointless(start, change, values) or self.servable.why_not(changed)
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

    def _why_pointless(self, start: int, change: Setting, values: Setting) -> str | None:
        rows = [row for row in self.run.rows if row["setting"] == start]
        reasons = any(row.get("think") for row in rows)
        if self.run.settings[start].get("calibrate") and not change.keys() & {*PROMPT_AXES, "choices", "do_sample"}:
            return "the leader is calibrated, which generates nothing."
        if values["num_beams"] > 1 and any(values.get(name) for name in OUTPUT_CONSTRAINTS):
            return "constrained beam search falls back to generate, which is slow."
        if change.get("thinking_budget") and rows and not reasons:
            return "the baseline does not reason."
        is_costly = change.get("thinking_budget") or name_of(change) in ("instructions", "calibration")
        if is_costly and rows and self._leader_is_perfect():
            return "the leader is right on every tuning example."
        if reasons and change.get("stop_strings"):
            return "they would end the reasoning too."
        if reasons and change.get("num_beams", 1) > 1:
            return "beam search over the reasoning is slow."
        is_shorter = change.get("max_new_tokens", 0) < self.run.settings[start].get("max_new_tokens", 0)
        if change.keys() == {"max_new_tokens"} and is_shorter:
            if reasons:
                return "a shorter one would cut the reasoning off."
            if all(row["new_tokens"] <= change["max_new_tokens"] for row in rows):
                return "a shorter one would change no output."
        return None

    def _leader_is_perfect(self) -> bool:
        metric = self.run.metrics[0]
        leader = self.run.table.iloc[0]
        return metric.is_a_share and metric.sign * leader[metric.name] == 1 and leader.get("meets", True)

    def _leaders(self, most: int) -> list[int]:
        if not self.run.rows:
            return [BASELINE]
        return self.run.table["setting"].tolist()[:most]

    def _batch(self, name: str, numbers: list[int]) -> Proposer:
        """The leader is noted after it, also if time runs out on the way."""
        self.stage = name.capitalize()
        self._on_work()
        self.record.stages.append({"name": name, "before": self._leaders(1)[0]})
        try:
            yield Batch(self.stage, numbers)
        finally:
            self.record.stages[-1]["leader"] = self._leaders(1)[0]

    def _sum_up(self) -> None:
        """Each stage's gain over the leader before it. A later pass is listed only where it changed the leader."""
        gain = TuningGains(self.run, self.run.metrics[0])
        stages: list[dict] = []
        for stage in self.record.stages:
            listed = [each["name"] for each in stages]
            is_first = stage["name"] not in (MORE_EXAMPLES, *self.record.unfinished, *listed)
            if is_first or stage["leader"] != stage["before"]:
                stages.append(stage | {"gain": gain(stage["leader"], over=stage["before"])})
        self.record.stages = stages

    def _on_work(self) -> None:
        """The first round of the search, and the first examples of the verdict, run whatever the time."""
        done = len(self.evaluator.generated) + len(self.evaluator.reused)
        self.clock.tell(self.stage, min(done / self.planned, 0.99))
        if self.run.rows and not self.is_judging and self.clock.left < self._seconds_for_the_verdict():
            raise TimeIsUp

    def _seconds_for_the_verdict(self) -> float:
        most = VERDICT_SHARE * self.clock.seconds
        if not self.clock.has_budget or not self.held_out:
            return 0
        if not self.evaluator.generated:
            return most
        seconds_each = (self.clock.spent - self.began) / len(self.evaluator.generated)
        return min(CAUTION * seconds_each * 2 * sum(map(len, self.held_out)), most)

    def _judged_in_time(self) -> list[Example]:
        """Generate what the verdict needs, for as many held-out units as there is time. No score decides how many."""
        self.stage = "Verdict"
        self.is_judging = True
        pair = {number: self.run.settings[number] for number in (BASELINE, self.run.best)}
        start = self.clock.spent
        done = 0
        size = max(FEWEST_UNITS, FIRST_ROUND) if self.clock.has_budget else HELD_OUT_UNITS
        while size > 0 and done < len(self.held_out):
            new_before = len(self.evaluator.generated)
            examples = _examples(self.held_out[done : done + size])
            self.evaluator.evaluate_held_out(self.run, examples, pair)
            done += size
            if not self.clock.has_budget:
                break
            if len(self.evaluator.generated) - new_before >= len(examples):  # stored ones tell nothing of the speed
                size = min(int(self.clock.left / (self.clock.spent - start) * size), 4 * size)
            elif self.clock.left <= 0:
                break
            start = self.clock.spent
        return _examples(self.held_out[:done])


def _units_of(examples: Sequence[Example], seed: int) -> tuple[list[list[Example]], list[list[Example]]]:
    """The tuning units and the held-out ones, each in the order in which they are scored."""
    units = list(shuffled_units(examples, seed).values())
    return [unit for unit in units if unit[0].split == TUNING], [unit for unit in units if unit[0].split == HOLDOUT]


def _examples(units: Sequence[list[Example]]) -> list[Example]:
    return [example for unit in units for example in unit]
