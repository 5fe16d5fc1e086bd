"""Running one setting and the baseline on the examples that give the verdict."""

from typing import Any

from ..backends.deployment import prompts_are_hidden
from ..backends.protocol import ModelBackend, Options, Task
from ..backends.remote.deployment import for_a_server
from ..common.fingerprints import fingerprint
from ..common.messages import warn
from ..evidence.run import BASELINE, Row, Run
from ..examples.splits import HOLDOUT, TUNING
from ..profiles import LOADING_FIELDS
from ..serving.parameters import Setting
from .evaluator import REPLAYS, Evaluator, Settings


def confirm(run: Run, evaluator: Evaluator, setting: Setting, server: ModelBackend | None = None) -> None:
    """Measure what the verdict on `setting` needs, and store the run. If measuring fails, the run is as it was.

    With `server`, both settings run there, under this run's prompts and metrics.
    """
    is_new = setting not in run.settings
    number = len(run.settings) if is_new else run.settings.index(setting)
    pair = {BASELINE: run.settings[BASELINE], number: setting}

    if server is None:
        measured_by = evaluator
        rows, replays = _evaluate_missing(run, evaluator, pair, setting)
    else:
        measured_by = _evaluator_on(server, run, evaluator, pair)
        with measured_by.backend.opened():
            rows = measured_by.evaluate(run, run.examples_in(run.verdict_split), pair, "Confirming")
        if run.simultaneous and is_new:  # the interval must allow for one more setting
            confirm(run, evaluator, setting)

    run.tried_before[number] = _count_earlier_tries(run, measured_by, number, setting)
    run.include(setting)
    if server is None:
        run.add(rows)
        run.replays |= replays
        run.work = {**evaluator.backend.work(), "reused": len(evaluator.reused)}
    else:
        run.server_results[str(number)] = {"on": measured_by.backend.identity.label, "rows": rows}
    run.number = evaluator.store.save_run(run.to_record(), run.options["name"], run.number)


def _evaluate_missing(
    run: Run, evaluator: Evaluator, pair: Settings, setting: Setting
) -> tuple[list[Row], dict[int, list[bool]]]:
    """The rows that the run lacks for this verdict, and the replays of the settings that ran in 16-bit batches."""
    evaluator.backend.check_settings([run.settings[BASELINE], setting], [])
    split = run.verdict_split
    missing = {number: each for number, each in pair.items() if run.rows_of(split, number).empty}
    rows: list[Row] = []
    replays: dict[int, list[bool]] = {}
    if missing and split == HOLDOUT:
        rows, replays = evaluator.evaluate_held_out(run, run.examples_in(split), missing)
    elif missing:
        rows = evaluator.evaluate(run, run.examples_in(split), missing, "Confirming")
    if run.simultaneous and evaluator.batch_can_change(Task(run.examples[0].columns, run.with_shots(setting), 0)):
        _, replays = evaluator.evaluate_held_out(run, run.examples_in(TUNING)[:REPLAYS], pair)
    return rows, replays


def _evaluator_on(server: ModelBackend, run: Run, evaluator: Evaluator, pair: Settings) -> Evaluator:
    if server.builds_prompts:
        if prompts_are_hidden(run.description):
            raise ValueError(
                "this run's prompts come from its handler.py, so confirm it on a deployment of that handler"
            )
        loading = {name: getattr(server.profile, name) for name in LOADING_FIELDS}
        server = server.with_profile(for_a_server(run.description).replace(**loading))
    stated = [name for setting in pair.values() for name in setting]
    for caution in server.check_settings(list(pair.values()), [], stated):
        warn(caution)
    backend = server.for_sweep(Options())
    return Evaluator(
        backend, evaluator.store, evaluator.scorer.metrics, evaluator.seed, evaluator.samples, evaluator.progress
    )


def _count_earlier_tries(run: Run, evaluator: Evaluator, number: int, setting: Setting) -> int:
    """Note this try in the store, and count the other candidates that the same examples have judged."""
    if run.simultaneous and run.tried_before:  # all its settings are one try
        return max(run.tried_before.values())
    if run.simultaneous:
        keys = [example.key for example in run.examples_in(TUNING)]
        tried = run.settings
        identifier: list[Any] = [sorted(fingerprint(run.with_shots(each)) for each in tried)]
    else:
        keys = [example.key for example in run.examples_in(HOLDOUT)]
        tried = [run.settings[BASELINE], setting]
        identifier = [run.with_shots(setting)]

    # Other samples are another try. The default seed and count add nothing, as stores of the first release lack them.
    is_default_draw = evaluator.seed == 0 and evaluator.samples == 1
    if not is_default_draw and any(each["do_sample"] for each in tried):
        identifier += [evaluator.seed, evaluator.samples]
    candidate = fingerprint(evaluator.backend.fingerprint(), run.description["profile"], *identifier)

    others = 0
    if run.simultaneous or number != BASELINE:
        others = evaluator.store.note_judged(keys, candidate)
    if len(run.table) > 1:  # a verdict for the baseline also uses up the choice of a method
        method = run.options.get("verdict", "holdout")
        run.method_switched = bool(evaluator.store.note_judged([f"method {key}" for key in keys], method))
    return max(others, run.method_switched)
