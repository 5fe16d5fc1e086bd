"""What a verdict adds after `tune`: whether the model is worth using at all, and where it fails."""

from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from ..common.messages import count, listed
from ..metrics.labels import labels_in
from .explaining import followed_by, interval_in_words
from .paired_scores import Paired
from .parts import OTHERS, Breakdown, breakdown
from .scores import gain_of
from .tuned_run import TunedRun
from .verdict import Design, Line, Verdict, measure

FEWEST_TO_MISS = 3  # examples of a label that is never written. With fewer, that may be chance.


class TuneFindings(NamedTuple):
    run: TunedRun
    parts: Breakdown
    private: bool  # whether it may name what only one example has, and say what to do next
    floor_name: str | None = None
    over_no_model: Verdict | None = None  # the setting against the best baseline without a model
    wins_and_losses: tuple[int, int] = (0, 0)  # against that baseline

    @classmethod
    def of(cls, run: TunedRun, paired: Paired, number: int, design: Design, private: bool) -> "TuneFindings":
        metric = run.metrics[0]
        findings = cls(run, breakdown(run, paired, number, private), private)
        if not run.no_model:
            return findings
        tested, _ = paired.by_group()
        tables = {}
        for name, rows in run.no_model.items():
            tables[name] = run.generations.group_means(pd.DataFrame(rows)).droplevel("setting").loc[tested.index]
        best = min(tables, key=lambda name: gain_of(metric, tested, tables[name]).gain)
        gains = metric.sign * (tested[metric.name] - tables[best][metric.name])
        return findings._replace(
            floor_name=best,
            over_no_model=measure(tested, tables[best], run.metrics, design),
            wins_and_losses=(int((gains > 0).sum()), int((gains < 0).sum())),
        )

    def with_figures(self, verdict: Verdict) -> Verdict:
        if self.over_no_model:
            floor = self.over_no_model.baseline_score
            verdict = replace(verdict, floor=floor, floor_name=self.floor_name, above_floor=self.over_no_model.gain > 0)
        if self.parts.kind == "input length":
            return verdict
        scores = {part.name: part.score for part in self.parts.parts}
        return replace(
            verdict, parts=scores, never_written=self.parts.never_written, wholly_right=self.parts.wholly_right
        )

    def reservations(self) -> list[str]:
        """Why a setting that beats the baseline may still not be worth serving."""
        reasons = []
        common = {part.name for part in self.parts.parts if part.examples >= FEWEST_TO_MISS}
        missed = [repr(label) for label in self.parts.never_written if label in common]
        if missed:
            reasons.append(f"it never writes the {'label' if len(missed) == 1 else 'labels'} {listed(missed)}")
        if self.over_no_model and self.over_no_model.outcome == "unclear" and self.over_no_model.gain > 0:
            reasons.append("its lead over no model could be luck")
        return reasons

    def with_words(self, verdict: Verdict) -> Verdict:
        if verdict.above_floor is False:
            first = (
                f"{self.floor_name} scores {verdict.floor:.3f}, and this setting {verdict.score:.3f}. Try a better "
                "prompt or a stronger model, or do without one."
            )
            verdict = replace(verdict, advice=followed_by(first, verdict.advice))
        kinds = {"label": self._on_labels, "field": self._on_fields, "input length": self._on_lengths}
        verdict = verdict.with_lines(Line("lead", self._on_the_lead()), *kinds[self.parts.kind]())
        if not self.run.unfinished:
            return verdict
        stages = ", ".join(self.run.unfinished)
        advice = " Raise minutes=." if self.private else ""
        return verdict.with_lines(Line("time", f"It ran out before these stages were done: {stages}.{advice}"))

    def _on_the_lead(self) -> str:
        if not self.over_no_model:
            return ""
        text = f"{self.over_no_model.gain:+.3f} over no model"
        if self.over_no_model.outcome != "unconfirmed":
            text += f" ({interval_in_words(self.over_no_model, simultaneous=False)})"
        wins, losses = self.wins_and_losses
        return f"{text}: higher on {count(wins, self.run.group_noun)}, and lower on {losses:,}"

    def _on_labels(self) -> list[Line]:
        examples = {part.name: part.examples for part in self.parts.parts}
        never = [f"{label!r:.60} ({count(examples[label], 'example')})" for label in self.parts.never_written]
        written = [part for part in self.parts.parts if part.name not in (*self.parts.never_written, OTHERS)]
        lowest = [f"{p.name!r:.60} ({p.score * p.examples:.0f} of {p.examples:,})" for p in written[:3] if p.score < 1]
        lines = []
        if never:
            lines.append(Line("misses", f"It never writes {listed(never)}."))
        if lowest:
            lines.append(Line("recall", f"lowest for {', '.join(lowest)}"))
        return [*lines, Line("left out", self._on_other_labels())]

    def _on_other_labels(self) -> str:
        """A note on the references' labels that the output constraint does not allow."""
        found: set[str] = set()
        for example in self.run.examples:
            references = example.columns["references"]
            for text in references:
                found.update(labels_in(text) if self.run.task == "multi_label" else [text])
        others = sorted(found - set(self.run.allowed_labels))
        held_out = [f"{label!r:.60}" for label in others if label in self.run.public_names]
        one_offs = [f"{label!r:.60}" for label in others if label not in self.run.public_names]
        sentences = []
        if held_out:
            sentences.append(f"Only held-out examples have {listed(held_out)}, so the allowed labels lack that.")
        if one_offs:
            names = f" ({listed(one_offs)})" if self.private else ""
            sentences.append(f"A reference that occurs once is no allowed label: there are {len(one_offs):,}{names}.")
        return " ".join(sentences)

    def _on_fields(self) -> list[Line]:
        text = f"{self.parts.wholly_right:.0%} are wholly right"
        lowest = [f"{part.name!r:.60} {part.score:.2f}" for part in self.parts.parts[:3] if part.score < 1]
        if lowest:
            text += f"; the weakest fields are {', '.join(lowest)}"
        return [Line("records", text)]

    def _on_lengths(self) -> list[Line]:
        if len({part.score for part in self.parts.parts}) < 2:
            return []
        weakest = min(self.parts.parts, key=lambda part: self.run.metrics[0].sign * part.score)
        return [Line("weakest", f"{weakest.score:.3f} on the {count(weakest.examples, 'input')} of {weakest.name}")]
