"""A sweep from start to end: check everything, tune, then confirm the winner.

To follow it down to the model, read `tuning/evaluator.py`, `backends/local/backend.py` and `decoding/engine.py`.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from .backends.backend import Backend, Options
from .backends.prompts import template_fields
from .evidence.run import Run
from .evidence.run_parts import RunOptions
from .examples.few_shot import with_shots
from .examples.reading import read_for_templates
from .examples.sameness import Example
from .examples.splits import chosen_holdout, on_own_split, split
from .examples.table import INPUT_COLUMNS, NOTES
from .metrics import Metric, mismatches
from .metrics.choices import with_letters
from .model import Model
from .results import Results
from .space import MAX_SETTINGS, Space, with_baseline
from .tuning import notes, planning
from .tuning.confirming import confirm
from .tuning.evaluator import Evaluator
from .tuning.pools import tuning_pool
from .tuning.search import listed_settings, search
from .tuning.store import DEFAULT_PATH, Store


def sweep(
    model: Model,
    examples: Any,
    space: Space | None = None,
    *,
    metric: Any,
    baseline: Mapping[str, Any] | None = None,
    holdout: float | str | None = None,
    group: str | None = None,
    seed: int = 0,
    samples: int = 1,
    store: str | os.PathLike | None = DEFAULT_PATH,
    engine: str = "auto",
    name: str | None = None,
    race: bool = False,
    trials: int | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    gpus_per_worker: int = 1,
    max_rows: int | None = None,
    max_settings: int = MAX_SETTINGS,
    progress: bool = True,
    as_served: bool = False,
    require: Mapping[str, Any] | None = None,
    verdict: str = "holdout",
    target: str = "handler",
) -> Results:
    """Try each setting on the tuning examples, then test the best one against the baseline on the held-out examples.

        results = gk.sweep(model, "examples.csv", {"num_beams": [1, 2, 4]}, metric="rougeL")

    Args:
        model: From `gk.load`, `gk.load_handler` or `gk.connect`.
        examples: A file, a DataFrame, a list of dicts or a bundled set's name, as `gk.read_examples` takes them.
        space: A dict with a list of values for each parameter, of which every combination is tried; or a list of such
            dicts. None tries the usual beams, temperatures and repetition penalties.
        metric: A name such as "rougeL" or "exact_match", a function of the output and the example, a `gk.Metric`, or
            a list of these. The first one ranks the settings.
        baseline: What you serve today, where that differs from the model's defaults. The winner has to beat it.
        holdout: The share of the examples that is kept for the verdict, or a value of their `split` column. None takes
            their own test rows, or else 0.3. With 0, a gain stays unconfirmed.
        group: A column, such as a customer or a document. Rows that share its value stay together and count as one.
        seed: For sampling, racing, searching and drawing shots. It does not change which examples are held out.
        samples: How many outputs to draw for each example under a setting that samples.
        store: The SQLite file that keeps every generation, so that the same call resumes. None keeps nothing.
        engine: "auto" shares work between settings wherever that gives the text of `generate`. "tree" refuses to run
            where it cannot share, and "generate" makes one plain call for each output.
        name: A name for this run, by which `Results.open` finds it in the store.
        race: Drop settings that are clearly behind, before they have run on every example.
        trials: How many settings to try from a space that holds a `gk.Range`.
        workers: Spread the work over this many Ray actors, each with its own copy of the model.
        cluster: The address of a running Ray cluster.
        gpus_per_worker: For a model that needs several GPUs.
        max_rows: The most sequences in one forward call. None goes by the free memory.
        max_settings: The largest space to accept.
        progress: Whether to show progress bars.
        as_served: In 16 bits, run the examples for the verdict one at a time, so that they round as requests do.
        require: Requirements that the winner must meet, on columns of the table, such as `{"cut_off": "<= 0.05"}`.
        verdict: "holdout", or "simultaneous", which uses every example both to choose and to test, and widens the
            interval to allow for that. It suits a small set.
        target: What will serve the result: "handler", "vllm", "llama.cpp" or "ollama". A setting that it cannot
            serve is refused.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must come from gk.load, gk.load_handler or gk.connect, got a {type(model).__name__}")
    backend_options = Options(engine, max_rows, workers, cluster, gpus_per_worker)
    planning.check_options(backend_options, seed, samples=samples, trials=trials, max_settings=max_settings)
    planning.check_method(verdict, race, trials)
    seed = int(seed)
    samples = int(samples)
    group = planning.one_column(group)

    # Nothing is generated until the settings, the metrics and the examples have all been checked.
    plan = planning.plan_sweep(model.backend, space, baseline, trials, seed, max_settings, target)
    prompt_columns = model.backend.prompt_columns + template_fields(plan.widest.settings)
    table = read_for_templates(examples, [name for name in prompt_columns if name != "tools"])
    holdout = 0 if verdict == "simultaneous" else chosen_holdout(table, holdout)
    options = RunOptions(holdout, group, seed, samples, name, bool(as_served), require or None, verdict, target)
    metrics = planning.checked_metrics(metric, plan.widest.settings, plan.resolver.profile, options, race)
    in_splits = split(table, holdout, group, prompt_columns)
    given = Given(table, in_splits, [on_own_split(table, holdout, in_splits)])
    with started(model.backend, plan, metrics, given, options, backend_options, store, progress) as (run, evaluator):
        notes.about_the_size(run, plan)
        search(run, evaluator, listed_settings(run), race)
        if plan.search:
            search(run, evaluator, plan.search.propose(run), race)
        return finished(run, evaluator)


class Given(NamedTuple):
    """The user's examples."""

    table: pd.DataFrame
    examples: list[Example]  # each in its split
    notes: list[str | None]  # on how they were read and split
    has_labels: bool = False  # which drawn shots then cover


@contextlib.contextmanager
def started(
    backend: Backend,
    plan: planning.SweepPlan,
    metrics: Sequence[Metric],
    given: Given,
    options: RunOptions,
    backend_options: Options,
    store: str | os.PathLike | None,
    progress: bool,
    checked: Sequence[Example] | None = None,
) -> Iterator[tuple[Run, Evaluator]]:
    """A run without rows, and its evaluator, once the examples have been checked under every prompt.

    With `checked`, only those are, and only under the baseline's.
    """
    planning.check_measurable(backend, options.require)
    prompt_columns = backend.prompt_columns + template_fields(plan.widest.settings)
    shots, examples = planning.divide(given.examples, plan, prompt_columns, options, given.has_labels)
    metrics = planning.fitted_metrics(metrics, shots, examples)
    first_index = planning.first_index(metrics)
    profile = backend.profile
    looks_up = any(setting.get("nearest_shots", profile.nearest_shots) for setting in plan.widest.settings)
    draws_pool = looks_up and not profile.pool
    if draws_pool:
        fields = list(dict.fromkeys([*profile.fields, "input", *template_fields(plan.widest.settings)]))
        backend = backend.with_profile(profile.replace(pool=tuning_pool(examples, fields, first_index)))
        plan = plan._replace(resolver=with_baseline(backend.resolver, plan.resolver.baseline))
    backend = backend.for_sweep(backend_options._replace(named=plan.named))
    opened_store = Store(store)
    metrics = [each.for_run(opened_store, progress) for each in metrics]
    evaluator = Evaluator(backend, opened_store, metrics, options.seed, options.samples, progress)
    settings = [with_letters(with_shots(each, shots), first_index, profile.shots) for each in plan.widest.settings]
    if checked is None:
        checked = examples
    else:
        settings = settings[:1]
    shortened = evaluator.validate(checked, settings)
    fallbacks = evaluator.fallbacks(checked, settings)

    with backend.opened():
        plan.warnings.extend(evaluator.recognise(checked, settings))
        run = planning.new_run(backend, plan, metrics, shots, examples, options)
        run.prompts.drew_pool = draws_pool
        run.prompts.input_columns = given.table.attrs.get(INPUT_COLUMNS, [])
        run.notes.general += given.table.attrs.get(NOTES, [])
        for note in given.notes:
            notes.tell(run, note)
        notes.about_the_plan(run, backend, plan, shortened, len(checked))
        notes.about_slow_settings(run, fallbacks)
        notes.about_the_examples(run, prompt_columns, len(given.examples))
        notes.about_the_references(run, mismatches(given.table, metrics))
        yield run, evaluator


def finished(run: Run, evaluator: Evaluator) -> Results:
    """Judge the winner, and store the run."""
    notes.about_the_outputs(run)
    notes.about_unread_reasoning(run)
    notes.about_the_answers(run)
    notes.about_memorising(run)
    confirm(run, evaluator, run.settings[run.best])
    return Results(run, evaluator.store, evaluator)
