"""Putting one setting and the baseline to the held-out examples."""

from ..backends.deployment import prompts_are_hidden
from ..backends.protocol import Backend, Options, Task
from ..backends.remote.deployment import for_a_server
from ..common.fingerprints import fingerprint
from ..common.messages import warn
from ..evidence.run import BASELINE, Run
from ..examples.splits import HOLDOUT, TUNING
from ..profiles import LOADING_FIELDS
from ..serving.parameters import Setting
from .bench import REPLAYS, Bench
from .scoring import Row


def confirm(run: Run, bench: Bench, setting: Setting) -> None:
    """Measure what the verdict on `setting` needs, and store the run. If measuring fails, the run is as it was."""
    bench.backend.check_settings([run.settings[BASELINE], setting], [])
    known = run.number_of(setting)
    number, split = len(run.settings) if known is None else known, run.judging_side
    pair = {BASELINE: run.settings[BASELINE], number: setting}
    todo = {n: each for n, each in pair.items() if run.generations(split, n).empty}
    rows: list[Row] = []
    replays: dict[int, list[bool]] = {}
    if todo and split == HOLDOUT:
        rows, replays = bench.hold_out(run, run.side(split), todo)
    elif todo:
        rows = bench.measure(run, run.side(split), todo, "Confirming")
    if run.simultaneous and bench.backend.batches(Task(run.examples[0].columns, run.filled(setting), 0)):
        replays = bench.hold_out(run, run.side(TUNING)[:REPLAYS], pair)[1]
    tried = _note_the_try(run, bench, number, setting)
    run.include(setting)
    run.add(rows)
    run.replays |= replays
    run.tried_before[number], run.work = tried, {**bench.backend.work(), "reused": len(bench.reused)}
    run.number = bench.store.save_run(run.to_record(), run.options["name"], run.number)


def confirm_on(run: Run, own: Bench, backend: Backend, setting: Setting) -> None:
    """As `confirm`, with both settings measured by another back end, under this run's prompts and metrics."""
    if backend.builds_prompts and prompts_are_hidden(run.description):
        raise ValueError("this run's prompts come from its handler.py, so confirm it on a deployment of that handler")
    if backend.builds_prompts:
        loading = {name: getattr(backend.profile, name) for name in LOADING_FIELDS}
        backend = backend.with_profile(for_a_server(run.description).replace(**loading))
    number = len(run.settings) if (known := run.number_of(setting)) is None else known
    pair = {BASELINE: run.settings[BASELINE], number: setting}
    for caution in backend.check_settings([*pair.values()], [], [name for each in pair.values() for name in each]):
        warn(caution)
    bench = Bench(backend.for_sweep(Options()), own.store, own.scorer.metrics, own.seed, own.samples, own.progress)
    with bench.backend.opened():
        rows = bench.measure(run, run.side(run.judging_side), pair, "Confirming")
    if run.simultaneous and known is None:  # the interval must allow for it
        confirm(run, own, setting)
    tried = _note_the_try(run, bench, number, setting)
    run.include(setting)
    run.add([])
    run.tried_before[number], run.served[str(number)] = tried, {"on": bench.backend.identity.label, "rows": rows}
    run.number = own.store.save_run(run.to_record(), run.options["name"], run.number)


def _note_the_try(run: Run, bench: Bench, number: int, setting: Setting) -> int:
    """How many other candidates the judging examples have seen. A simultaneous verdict tries its settings as one."""
    if run.simultaneous and run.tried_before:
        return max(run.tried_before.values())
    judges = [example.key for example in run.side(TUNING if run.simultaneous else HOLDOUT)]
    tried = run.settings if run.simultaneous else [setting]
    # Another draw is another try. The default draw adds nothing, as stores of format 1 know candidates without one.
    draw = [bench.seed, bench.samples]
    redrawn = draw != [0, 1] and any(each["do_sample"] for each in (run.settings[BASELINE], *tried))
    what = sorted(fingerprint(run.filled(each)) for each in tried) if run.simultaneous else run.filled(setting)
    candidate = fingerprint(bench.backend.fingerprint(), run.description["profile"], what, *draw * redrawn)
    others = bench.store.note_judged(judges if run.simultaneous or number != BASELINE else [], candidate)
    if len(run.table) > 1:  # also a verdict for the baseline uses up the choice of a method
        method = run.options.get("verdict", "holdout")
        run.switched = bool(bench.store.note_judged([f"method {key}" for key in judges], method))
    return max(others, run.switched)
