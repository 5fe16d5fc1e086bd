"""A new run from the generations of a finished one, under other metrics."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from ..backends.backend import Backend, Options
from ..backends.description import Description
from ..common.fingerprints import fingerprint
from ..common.messages import count, warn
from ..evidence.rows import BASELINE, Row
from ..evidence.run import Run
from ..evidence.scores import MetricSpec
from ..evidence.tuned_run import TunedRun
from ..metrics import Metric, answer_column, as_metrics, mismatches
from ..metrics.builtins import BUILT_IN
from ..metrics.corpus import statistics_column
from . import confirming, notes, planning
from .evaluator import Evaluator
from .scoring import Scorer
from .store import Store

SAME_MODEL = ("architecture", "dtype", "digest", "adapter")


def rescore(
    old: Run, metric: Any, store: Store, backend: Backend | None, progress: bool
) -> tuple[Run, Evaluator | None]:
    """The new run, which is stored. With a back end, its winner is confirmed, and it gets an evaluator.

    Under its own metrics, a run whose winner awaits confirming is completed, and keeps its number and its name.
    """
    metrics = _checked_metrics(old, _as_before(old) if metric is None else metric)
    metrics = [each.for_run(store, progress) for each in metrics]
    run = _scored_again(old, Scorer(metrics, store, old.options.samples))
    completes = run.metrics == old.metrics and old.awaits_confirming(old.best)
    if completes:
        run.notes.on_metrics = old.notes.on_metrics[:1]  # on its origin
    else:
        run.number = None
        run.options = replace(old.options, name=_own_name(old, run.metrics[0], store))
    notes.about_the_references(run, mismatches(pd.DataFrame([example.columns for example in run.examples]), metrics))
    notes.about_the_answers(run)
    if backend is None:
        run.notes.on_judges = [note for each in metrics for note in each.notes()]
        if not run.awaits_confirming(run.best):
            count_stored_try(run, store, run.best)
        confirming.save(run, store)
        return run, None

    evaluator = Evaluator(backend, store, metrics, run.options.seed, run.options.samples, progress)
    with backend.opened():
        for warning in evaluator.recognise(run.examples, [run.with_shots(run.settings[BASELINE])]):
            warn(warning)
        confirming.confirm(run, evaluator, run.settings[run.best])
    return run, evaluator


def count_stored_try(run: Run, store: Store, number: int) -> None:
    """For a setting that has all its generations, in a run without its model."""
    model = run.model_fingerprint or fingerprint(run.identity.to_dict())
    confirming.count_try(run, store, model, number, run.settings[number])


def backend_for(run: Run, backend: Backend) -> Backend:
    """The user's model under the run's profile, if it is the one that the run swept."""
    if backend.builds_prompts:
        backend = backend.with_profile(run.resolver.profile)
    backend = backend.for_sweep(Options(named=run.description.named))
    then, now = _identity(run.description), _identity(backend.describe())
    for name, value in then.items():
        if value is not None and value != now[name]:
            raise ValueError(
                f"this run swept {run.model_label}, and {backend.identity.label} differs from it in its {name}: "
                f"{now[name]!s:.40} against {value!s:.40}. Pass that model, or none."
            )
    return backend


def _identity(description: Description) -> dict[str, Any]:
    model = description.model
    return {
        **{name: getattr(model, name) for name in SAME_MODEL},
        "quantize": model.quantize or "none",
        "name": None if model.digest else model.name,
        "tokenizer": description.tokenizer,
        "handler": description.handler_digest,
    }


def _checked_metrics(old: Run, metric: Any) -> list[Metric]:
    metrics = as_metrics(metric)
    for name in {each.name for each in old.metrics} - {each.name for each in metrics}:
        if any(requirement.column in (name, f"{name}_low", f"{name}_high") for requirement in old.requirements):
            raise ValueError(
                f"this run has a requirement on {name}, which still holds; list {name} after the new metric"
            )
    planning.checked_metrics(metrics, old.settings, old.resolver.profile, old.options)
    return planning.fitted_metrics(metrics, old.prompts.few_shot, old.examples)


def _scored_again(old: Run, scorer: Scorer) -> Run:
    examples = {example.id: example.columns for example in old.examples}
    scores = {name for metric in old.metrics for name in _columns_of(metric)}

    def again(rows: Sequence[Row]) -> list[Row]:
        bare = [{name: value for name, value in row.items() if name not in scores} for row in rows]
        for row in bare:
            row.setdefault("prompt_tokens", None)  # an old metric may have had that name
        return scorer(bare, examples)

    run = replace(
        old,
        metrics=[MetricSpec.of(metric) for metric in scorer.metrics],
        rows=again(old.rows),
        server_results={key: each._replace(rows=again(each.rows)) for key, each in old.server_results.items()},
        notes=replace(copy.deepcopy(old.notes), on_metrics=[_on_its_origin(old)]),
        tries=replace(old.tries, earlier={}),
        prompts=copy.deepcopy(old.prompts),
        settings=list(old.settings),
        replays=dict(old.replays),
    )
    if isinstance(run, TunedRun):
        run.stages = [stage | {"gain": None} for stage in run.stages]
        run.no_model = {name: again(rows) for name, rows in run.no_model.items()}
    if not run.metrics[0].scores_as(old.metrics[0]):
        for number, before in old.tries.earlier.items():
            is_another = number not in (BASELINE, run.best) and not old.simultaneous
            run.tries.under_other_metrics = max(run.tries.under_other_metrics, before + is_another)
    return run


def _own_name(old: Run, metric: MetricSpec, store: Store) -> str | None:
    if not old.options.name:
        return None
    taken = {name for _, name, _ in store.runs()}
    name = f"{old.options.name} by {metric.name}"
    names = itertools.chain([name], (f"{name} {number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def _as_before(run: Run) -> list[Metric]:
    """A run's own metrics, from what its store knows of them."""
    metrics = []
    for spec in run.metrics:
        metric = None
        if spec.name in BUILT_IN and (spec.kind == "built-in" or spec.corpus):
            options = spec.corpus["options"] if spec.corpus else {}
            if spec.name == "choice_match" and run.prompts.first_index is not None:
                options = {"first_index": run.prompts.first_index}
            metric = Metric(spec.name, options=options).for_column([example.columns for example in run.examples])
        if metric is None or not MetricSpec.of(metric).scores_as(spec):
            names = ", ".join(each.name for each in run.metrics)
            raise ValueError(f"a store cannot keep how {spec.name} is scored, so pass the metrics again: {names}")
        metrics.append(metric)
    return metrics


def _columns_of(metric: MetricSpec) -> list[str]:
    return [metric.name, answer_column(metric.name), statistics_column(metric.name)]


def _on_its_origin(old: Run) -> str:
    text = f"Scored again, from the generations of run {old.number}, which ranked by {old.metrics[0].name}."
    dropped = int((old.table["examples"] < old.table["examples"].max()).sum())
    if dropped:
        text += f" Its race dropped {count(dropped, 'setting')} by that metric, and those cannot win here."
    if old.searched or isinstance(old, TunedRun):
        text += " Its search chose the values to try by that metric."
    return text
