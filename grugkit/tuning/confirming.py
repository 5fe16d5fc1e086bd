"""Running one setting and the baseline on the examples that give the verdict."""

from datetime import UTC, datetime
from typing import Any

from ..backends.backend import Backend, Options, Task
from ..backends.prompts import prompted
from ..common.fingerprints import fingerprint
from ..common.messages import warn
from ..evidence import run_verdict
from ..evidence.records import from_record, to_record
from ..evidence.rows import BASELINE, Row
from ..evidence.run import Run
from ..evidence.run_parts import ServerResult
from ..examples.sameness import Example, matching
from ..examples.splits import HOLDOUT, TUNING
from ..formats import as_in_keys
from ..profiles.profile import LOADING_FIELDS
from ..serving.handler import Setting
from ..space import decoding_of, in_order
from .evaluator import REPLAYS, Evaluator, Settings
from .planning import check_measurable
from .store import Store

LONGEST_PROMPT = 6000  # characters that are kept to be shown


def confirm(run: Run, evaluator: Evaluator, setting: Setting, server: Backend | None = None) -> None:
    """Measure what the verdict on `setting` needs, and store the run. If measuring fails, the run is as it was.

    With `server`, both settings run there, under this run's prompts and metrics.
    """
    number = run.number_of(setting)
    is_new = number is None
    if number is None:
        number = len(run.settings)
    pair = {BASELINE: run.settings[BASELINE], number: setting}
    examples = [example for example in run.scorable(list(pair.values())) if example.split == run.verdict_split]
    if not examples and run.examples_in(run.verdict_split):
        raise ValueError("the shots of this setting show every example that could judge it; take other shots")

    if server is None:
        measured_by = evaluator
        rows, replays = _evaluate_missing(run, evaluator, examples, pair, setting)
    else:
        measured_by = _evaluator_on(server, run, evaluator, pair)
        with measured_by.backend.opened():
            for warning in measured_by.recognise(examples, [run.with_shots(each) for each in pair.values()]):
                warn(warning)
            rows = measured_by.evaluate(run, examples, pair, "Confirming")
        if run.simultaneous and is_new:  # the interval must allow for one more setting
            confirm(run, evaluator, setting)

    run.model_fingerprint = evaluator.backend.fingerprint
    count_try(run, evaluator.store, measured_by.backend.fingerprint, number, setting)
    run.include(setting)
    if server is None:
        run.add(rows)
        run.replays |= replays
        run.work = {**evaluator.backend.work.to_dict(), "reused": len(evaluator.reused)}
        _recall_server(run, evaluator, number, examples)
        _keep_a_prompt(run, evaluator.backend, number, examples or run.examples)
    else:
        run.server_results[number] = ServerResult(measured_by.backend.identity.label, rows)
    run.notes.on_judges = [note for metric in evaluator.scorer.metrics for note in metric.notes()]
    save(run, evaluator.store)


def save(run: Run, store: Store) -> None:
    run.number = store.save_run(to_record(run), run.options.name, run.number)
    run.finished = f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S}"


def _keep_a_prompt(run: Run, backend: Backend, number: int, examples: list[Example]) -> None:
    """Keep the setting's finished prompt for the shortest example, so that it can be shown without the model."""
    if backend.builds_prompts:
        shortest = min(examples, key=lambda example: len(str(example.columns["input"])))
        prompt = backend.prompt_of(Task(shortest.columns, run.with_shots(run.settings[number])))
        half = LONGEST_PROMPT // 2
        if len(prompt) > LONGEST_PROMPT:
            prompt = f"{prompt[:half]}\n[… {len(prompt) - LONGEST_PROMPT:,} more characters …]\n{prompt[-half:]}"
        run.prompts.samples[str(number)] = prompt


def _evaluate_missing(
    run: Run, evaluator: Evaluator, examples: list[Example], pair: Settings, setting: Setting
) -> tuple[list[Row], dict[int, list[bool]]]:
    """The rows that the run lacks for this verdict, and the replays of the settings that ran in 16-bit batches."""
    if run.number_of(setting) is None:
        evaluator.backend.check_settings([run.settings[BASELINE], setting], [], [])
    split = run.verdict_split
    missing = {number: each for number, each in pair.items() if run.generations.of(split, number).empty}
    rows: list[Row] = []
    replays: dict[int, list[bool]] = {}
    if missing and split == HOLDOUT:
        rows, replays = evaluator.evaluate_held_out(run, examples, missing)
    elif missing:
        rows = evaluator.evaluate(run, examples, missing, "Confirming")
    if split == TUNING and evaluator.batch_can_change(Task(run.examples[0].columns, run.with_shots(setting), 0)):
        _, replays = evaluator.evaluate_held_out(run, examples[:REPLAYS], pair)
    return rows, replays


def _evaluator_on(server: Backend, run: Run, evaluator: Evaluator, pair: Settings) -> Evaluator:
    if server.builds_prompts:
        if run.description.hides_prompts:
            raise ValueError(
                "this run's prompts come from its handler.py, so confirm it on a deployment of that handler"
            )
        loading = {name: getattr(server.profile, name) for name in LOADING_FIELDS}
        server = server.with_profile(run.description.profile_for_a_server.replace(**loading))
    check_measurable(server, run.options.require)
    stated = [name for setting in pair.values() for name in setting]
    for warning in server.check_settings(list(pair.values()), [], stated):
        warn(warning)
    backend = server.for_sweep(Options(named=stated))
    return Evaluator(
        backend, evaluator.store, evaluator.scorer.metrics, evaluator.seed, evaluator.samples, evaluator.progress
    )


def _recall_server(run: Run, evaluator: Evaluator, number: int, examples: list[Example]) -> None:
    """Reuse an earlier run's verdict from a server on this pair, or note that it is set aside."""
    if number == BASELINE or not examples:
        return
    for stored in evaluator.store.runs_with_servers():
        earlier = from_record(*evaluator.store.run(stored))
        earlier_number = _confirmed_as(earlier, run, number)
        if earlier_number is None:
            continue
        result = earlier.server_results[earlier_number]
        ran = {row["id"] for row in result.rows}
        pairs = matching(examples, [example for example in earlier.examples if example.id in ran])
        is_in_memory = run.identity.name is None  # its weights may have changed since
        if len(pairs) < len(examples) or is_in_memory:
            outcome = run_verdict.verdict_on(earlier, earlier_number).outcome
            run.notes.on_settings[str(number)] = (
                f"This sets aside the verdict {outcome!r} that run {stored} got for this setting on {result.on}, "
                "since the examples or the weights may differ. Confirm it there again."
            )
            return
        ids = {theirs.id: ours.id for ours, theirs in pairs}
        numbers = {BASELINE: BASELINE, earlier_number: number}
        rows = []
        for row in result.rows:
            if row["id"] in ids:
                kept = {name: value for name, value in row.items() if name in run.rows[0]}
                rows.append(
                    kept | {"id": ids[row["id"]], "setting": numbers[row["setting"]], "split": run.verdict_split}
                )
        rows = evaluator.scorer(rows, {example.id: example.columns for example in examples})
        run.server_results[number] = ServerResult(result.on, rows)
        return


def _confirmed_as(earlier: Run, run: Run, number: int) -> int | None:
    """The number that this setting has in an earlier run which confirmed it on a server, against the same baseline."""

    def served(owner: Run, index: int) -> tuple:
        setting = owner.with_shots(owner.settings[index])
        profile = as_in_keys(prompted(owner.resolver.profile, setting))
        return owner.identity, profile, in_order(decoding_of(setting))

    if served(earlier, BASELINE) != served(run, BASELINE):
        return None
    return next((index for index in earlier.server_results if served(earlier, index) == served(run, number)), None)


def count_try(run: Run, store: Store, model_fingerprint: str, number: int, setting: Setting) -> None:
    tries = _count_earlier_tries(run, store, model_fingerprint, number, setting)
    run.tries.earlier[number] = max(tries, run.tries.under_other_metrics)


def _count_earlier_tries(run: Run, store: Store, model_fingerprint: str, number: int, setting: Setting) -> int:
    """Note this try in the store, and count the other settings that the same examples have judged."""
    if run.simultaneous and run.tries.earlier:  # all its settings are one try
        return max(run.tries.earlier.values())
    if run.simultaneous:
        keys = [example.key for example in run.examples_in(TUNING)]
        tried = run.settings
        identifier: list[Any] = [sorted(fingerprint(in_order(run.with_shots(each))) for each in tried)]
    else:
        keys = [example.key for example in run.examples_in(HOLDOUT)]
        tried = [run.settings[BASELINE], setting]
        identifier = [in_order(run.with_shots(setting))]

    # Other samples are another try. Stores know a try with the default seed and count without them.
    draw = [run.options.seed, run.options.samples]
    if draw != [0, 1] and any(each["do_sample"] for each in tried):
        identifier += draw
    tested = fingerprint(model_fingerprint, as_in_keys(run.description.profile), *identifier)

    others = 0
    if run.simultaneous or number != BASELINE:
        metric = run.metrics[0]
        earlier = store.note_judged(keys, tested, f"{metric.sign:+} {metric.name} {metric.signature}".strip())
        run.tries.metric_switched = tested in earlier
        others = len(set(earlier) - {tested})
    if len(run.table) > 1:  # a verdict for the baseline also uses up the choice of a method
        method = run.options.verdict
        run.tries.method_switched = bool(store.note_judged([f"method {key}" for key in keys], method))
    return max(others, run.tries.method_switched)
