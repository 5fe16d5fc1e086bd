"""Putting one setting and the baseline to the held-out examples."""

from ..common.fingerprints import fingerprint
from ..evidence.run import BASELINE, Run
from ..examples.splits import HOLDOUT, TUNING
from ..serving.parameters import Setting
from .bench import Bench, Row


def confirm(run: Run, bench: Bench, setting: Setting) -> None:
    """Measure what the verdict on `setting` needs, and store the run. If measuring fails, the run is as it was."""
    bench.backend.check_settings([run.settings[BASELINE], setting], [])
    known = run.number_of(setting)
    number = len(run.settings) if known is None else known
    split = HOLDOUT if run.options["holdout"] else TUNING
    pair = {BASELINE: run.settings[BASELINE], number: setting}
    todo = {n: each for n, each in pair.items() if run.generations(split, n).empty}
    rows: list[Row] = []
    replays: dict[int, list[bool]] = {}
    if todo and split == HOLDOUT:
        rows, replays = bench.hold_out(run.side(split), todo, run.options["as_served"])
    elif todo:
        rows = bench.measure(run.side(split), todo, "Confirming")
    judges = [] if number == BASELINE else [example.key for example in run.side(HOLDOUT)]
    # Another draw is another try. The default draw adds nothing, as stores of format 1 know candidates without one.
    draw = [bench.seed, bench.samples]
    redrawn = draw != [0, 1] and any(each["do_sample"] for each in pair.values())
    candidate = fingerprint(bench.backend.fingerprint(), run.description["profile"], setting, *draw * redrawn)
    tried = bench.store.note_judged(judges, candidate)
    run.include(setting)
    run.add(rows)
    run.replays |= replays
    run.tried_before[number], run.work = tried, {**bench.backend.work(), "reused": bench.reused}
    run.number = bench.store.save_run(run.to_record(), run.options["name"], run.number)
