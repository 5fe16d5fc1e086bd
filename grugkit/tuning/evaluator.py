"""Evaluating settings on examples: look up the stored generations, generate the rest, and score them all."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..backends.backend import Backend, Generation, Task
from ..backends.candidates import Outcome, candidate_tasks, outcome_of
from ..common.fingerprints import fingerprint
from ..common.messages import count, in_notebook, say
from ..common.progress import Bar
from ..common.work import Fallback
from ..evidence.rows import Row
from ..evidence.run import Run, calibration_key
from ..examples.sameness import Example
from ..examples.splits import TUNING
from ..formats import under_earlier_keys
from ..metrics import Metric
from ..serving.handler import Setting
from ..space import Labels, prompt_of
from .calibrating import Calibration, calibrate
from .scoring import ScoreBuffer, Scorer
from .store import Store

Settings = Mapping[int, Setting]  # by their number in the run
REPLAYS = 2  # for each setting of a verdict
MOST_TASKS = 16_384  # in hand at a time, so that memory does not grow with the examples


class Evaluator:
    """Runs settings on examples through a back end and a store, and scores them."""

    def __init__(
        self,
        backend: Backend,
        store: Store,
        metrics: Sequence[Metric] = (),
        seed: int = 0,
        samples: int = 1,
        progress: bool = False,
    ) -> None:
        self.backend = backend
        self.store = store
        self.scorer = Scorer(metrics, store, samples)
        self.seed = seed
        self.samples = samples
        self.progress = progress
        self.on_work: Callable[[], None] = lambda: None  # is called while the back end works, and may raise to stop it
        self.generated: set[str] = set()  # store keys
        self.reused: set[str] = set()  # those that were in the store before this sweep
        self.to_fit_on: Sequence[Example] | None = None  # for `calibrate`, if not on all tuning examples of the run
        self._calibrations: dict[str, Calibration] = {}
        self._in_hand: dict[str, Any] = {}  # records that they were fitted on, and failures, which are not stored

    def validate(self, examples: Sequence[Example], settings: Sequence[Setting]) -> list[Any]:
        """Fail now on whatever would fail later. Returns the ids of the inputs that get shortened."""
        for setting in settings:
            with _naming(examples[0].columns):
                self.backend.shortens(self._task(examples[0], setting))

        # For each prompt, the setting with the most new tokens leaves the least room for the input.
        by_length = sorted(settings, key=lambda setting: setting.get("max_new_tokens", 0))
        longest = {repr(prompt_of(setting)): setting for setting in by_length}
        shortened = []
        for example in examples:
            with _naming(example.columns):
                answers = [self.backend.shortens(self._task(example, setting)) for setting in longest.values()]
            if any(answers):
                shortened.append(example.id)
        return shortened

    def fallbacks(self, examples: Sequence[Example], settings: Sequence[Setting]) -> list[Fallback | None]:
        """Why each setting would leave the decode tree, on the longest example. Refuses any that may not."""
        longest = max(examples, key=lambda example: len(str(example.columns["input"])))
        return [self.backend.fallback(self._task(longest, setting)) for setting in settings]

    def recognise(self, examples: Sequence[Example], settings: Sequence[Setting]) -> list[str]:
        """Have the back end decide which stored generations are its own. Returns any warnings about that."""
        tasks = (self._task(example, setting) for setting in settings for example in examples)
        return self.backend.recognise(self.store, list(itertools.islice(tasks, MOST_TASKS)))

    def evaluate(
        self,
        run: Run,
        examples: Sequence[Example],
        settings: Settings,
        label: str,
        as_served: Callable[[Task], bool] | None = None,
    ) -> list[Row]:
        """A scored row for each generation. `label` heads the progress bar, and `as_served` picks tasks to run alone.

        If a metric fails, the rest of its chunk is still generated and stored, so that the fixed sweep need not wait.
        """
        all_as_served = run.verdict_split == TUNING and run.options.as_served  # these rows also give the verdict
        by_folds = {number: self._calibrated(run, examples, setting) for number, setting in settings.items()}
        draws = []  # one for each row of an example
        for number, setting in settings.items():
            samples = self.samples if setting["do_sample"] else 1
            draws += [(number, run.with_shots(setting), sample) for sample in range(samples)]
        labels = Labels(list(settings.values()), run.names)
        buffer = ScoreBuffer(self.scorer, [number for number, _, _ in draws], lambda number: labels(settings[number]))
        by_length = sorted(examples, key=lambda example: len(str(example.columns["input"])))
        per_example = sum(setting.get("candidates", 1) for _, setting, _ in draws)
        chunk_size = max(MOST_TASKS // per_example, 1)

        rows: dict[Any, list[Row | None]] = {example.id: [] for example in examples}
        with Bar(label, len(examples) * per_example, self.progress) as bar, self._interruptible():
            for start in range(0, len(examples), chunk_size):
                origins: dict[Task, tuple[Example, int]] = {}
                for example in by_length[start : start + chunk_size]:
                    for number, setting, sample in draws:
                        task = self._task(example, setting, sample)
                        calibration = by_folds[number]
                        if calibration and example.split == TUNING:
                            fitted = calibration.for_tuning_example(example)
                            task = replace(task, setting=setting | {"calibrate": fitted})
                        if all_as_served or (as_served and as_served(task)):
                            task = replace(task, as_served=True)
                        origins[task] = (example, number)
                with contextlib.closing(self._outcomes(origins, bar)) as outcomes:
                    for task, outcome in outcomes:
                        if buffer.add(task, _row(*origins[task], task, outcome)):
                            bar.set_postfix_str(buffer.leader(), refresh=False)
                scored = buffer.finish()
                bar.set_postfix_str(buffer.leader(), refresh=False)
                for task, (example, _) in origins.items():
                    rows[example.id].append(scored.get(task))
        self._check_all_fitted([id for id, own in rows.items() if None in own])
        return [row for own in rows.values() for row in own if row]

    def _calibrated(self, run: Run, examples: Sequence[Example], setting: Setting) -> Calibration | None:
        """Fit the setting's maps, if these examples need any that are missing. The run keeps the one to serve."""
        if setting.get("calibrate") is not True:
            return None
        key = calibration_key(setting)
        is_needed = key not in run.prompts.calibrations or any(example.split == TUNING for example in examples)
        if is_needed and key not in self._calibrations:
            training = self.to_fit_on or [each for each in run.scorable([setting]) if each.split == TUNING]
            self._calibrations[key] = self.fit_calibration(run, training, setting)
            run.prompts.calibrations[key] = self._calibrations[key].served
        return self._calibrations.get(key)

    def fit_calibration(self, run: Run, examples: Sequence[Example], setting: Setting) -> Calibration:
        examples = sorted(examples, key=lambda example: example.content)
        unfitted = run.with_shots(setting) | {"calibrate": True}
        scores = self._records([Task(example.columns, unfitted) for example in examples], "Calibrating")
        return calibrate(setting["choices"], examples, scores)

    def _records(self, tasks: Sequence[Task], label: str) -> list[Any]:
        """What the back end gives for each task, from the store or now, before it is read."""
        keys = self._keys(tasks)
        records = self._stored(keys.values())
        self.reused |= records.keys() - self.generated
        missing = list({key: task for task, key in keys.items() if key not in records}.values())
        with Bar(label, len(missing), self.progress) as bar, self._interruptible():
            for key, record in self._generate(missing, keys, lambda share: bar.reach(share * len(missing))):
                records[key] = self._in_hand[key] = record
        self._check_all_fitted([task.example.get("id") for task, key in keys.items() if key not in records])
        return [records[keys[task]] for task in tasks]

    def _keys(self, tasks: Iterable[Task]) -> dict[Task, str]:
        keys = {}
        for task in tasks:
            with _naming(task.example):
                keys[task] = self.backend.key(task)
        return keys

    def _stored(self, keys: Collection[str]) -> dict[str, Any]:
        return self.store.generations(set(keys)) | {key: self._in_hand[key] for key in keys if key in self._in_hand}

    def evaluate_held_out(
        self, run: Run, examples: Sequence[Example], settings: Settings
    ) -> tuple[list[Row], dict[int, list[bool]]]:
        """The rows for a verdict. Also, for each setting that ran in 16-bit batches, whether a few replays agreed."""

        def runs_as_served(task: Task) -> bool:
            if run.options.as_served or not self.batch_can_change(task):
                return True
            served_key = self.backend.key(replace(task, as_served=True))
            stored = self.store.generations([self.backend.key(task), served_key])
            return list(stored) == [served_key]

        rows = self.evaluate(run, examples, settings, "Confirming", runs_as_served)

        columns = {example.id: example.columns for example in examples}
        to_replay: dict[Task, Row] = {}
        agreed: dict[int, list[bool]] = {}
        for number, setting in settings.items():
            candidates = (
                (Task(columns[row["id"]], run.with_shots(setting), row["seed"]), row)
                for row in rows
                if row["setting"] == number
            )
            batched = ((task, row) for task, row in candidates if not runs_as_served(task))
            for task, row in itertools.islice(batched, REPLAYS):
                to_replay[replace(task, as_served=True)] = row
                agreed[number] = []
        for task, outcome in self.outcomes(list(to_replay), "Replaying").items():
            row = to_replay[task]
            agreed[row["setting"]].append(outcome.served.text == row["output"])
        return rows, agreed

    def outcomes(self, tasks: Sequence[Task], label: str) -> dict[Task, Outcome]:
        """What each task generates, from the store or now, with no scoring."""
        total = sum(task.setting.get("candidates", 1) for task in tasks)
        with Bar(label, total, self.progress) as bar, self._interruptible():
            outcomes = dict(self._outcomes(tasks, bar))
        self._check_all_fitted([task.example.get("id") for task in tasks if task not in outcomes])
        return {task: outcomes[task] for task in tasks}

    def batch_can_change(self, task: Task) -> bool:
        """Whether the task would run in a batch whose rounding can change its text."""
        if not (self.backend.runs_in_batches and self.backend.identity.rounds_in_batches):
            return False
        fallback = self.backend.fallback(task)
        return not (fallback and fallback.alone)

    def _task(self, example: Example, setting: Setting, sample: int = 0) -> Task:
        """Make a task. Its seed depends on the example and not on the setting, so that sampled settings are paired."""
        seed = None
        if setting["do_sample"]:
            seed = int(fingerprint(self.seed, example.key, sample)[:8], 16) >> 1
        return Task(example.columns, setting, seed)

    def _outcomes(self, tasks: Iterable[Task], bar: Bar) -> Generator[tuple[Task, Outcome], None, None]:
        """Each task as soon as all of its candidates are there: the stored ones, and then new ones as they finish."""
        candidates = {task: candidate_tasks(task) for task in tasks}
        owners = {candidate: task for task, own in candidates.items() for candidate in own}
        keys = self._keys(owners)
        records = self._stored(keys.values())
        records |= under_earlier_keys(
            self.backend, self.store, {t: key for t, key in keys.items() if key not in records}
        )
        self.reused |= records.keys() - self.generated
        sharing: dict[str, list[Task]] = defaultdict(list)  # candidates with one key share one generation
        for candidate, key in keys.items():
            sharing[key].append(candidate)
        finished: dict[Task, dict[Task, Generation]] = defaultdict(dict)

        def completed_by(key: str, record: Any) -> Iterator[tuple[Task, Outcome]]:
            for candidate in sharing[key]:
                task = owners[candidate]
                finished[task][candidate] = self.backend.read(candidate, record)
                bar.finished += 1
                if len(finished[task]) == len(candidates[task]):
                    own = finished.pop(task)
                    yield task, outcome_of(task, [own[each] for each in candidates[task]])

        stored = sum(len(sharing[key]) for key in records)
        for key, record in records.items():
            yield from completed_by(key, record)
        if stored:
            bar.skip(stored)
        missing = [own[0] for key, own in sharing.items() if key not in records]
        start = bar.n
        new = self._generate(missing, keys, lambda share: bar.reach(start + share * (len(keys) - stored)))
        with contextlib.closing(new):
            for key, record in new:
                yield from completed_by(key, record)

    def _generate(
        self, tasks: Sequence[Task], keys: Mapping[Task, str], report: Callable[[float], None]
    ) -> Generator[tuple[str, Any], None, None]:
        """Each task's key and record, which is stored as it finishes. `report` hears what share is done."""
        if not tasks:
            return
        with self.store.writer() as writer:

            def on_progress(share: float) -> None:
                writer.write_if_due()
                report(share)
                self.on_work()

            for done, record in self.backend.run(tasks, on_progress):
                if self.backend.is_final(record):
                    writer.add(keys[done], record)
                else:
                    self._in_hand[keys[done]] = record
                self.generated.add(keys[done])
                yield keys[done], record
        report(1)

    def _check_all_fitted(self, ids_left_out: list[Any]) -> None:
        if not ids_left_out:
            return
        message = "out of memory even one generation at a time"
        if None not in ids_left_out:
            message += f", on example {', '.join(map(repr, dict.fromkeys(ids_left_out)))}"
        message += (
            ". Drop or shorten it (max_input_tokens and shorten in the profile), or use fewer beams or new tokens."
        )
        if self.store.path:
            message += " The other examples are stored."
        raise MemoryError(message)

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        """Turn an interrupt into advice on how to resume, in place of the traceback of a forward call."""
        try:
            yield
        except KeyboardInterrupt:
            advice = "A sweep resumes only with a store, and a model loaded from the Hub or a folder."
            if self.store.path and self.backend.identity.name:
                saved = count(len(self.generated), "new generation")
                advice = f"{saved} saved in {self.store.path}; run the same call again to resume."
            if not in_notebook():
                say(f"\nInterrupted. {advice}")
            interrupt = KeyboardInterrupt(advice)
            vars(interrupt)["_render_traceback_"] = lambda: [f"Interrupted. {advice}"]  # which IPython shows
            raise interrupt from None


def _row(example: Example, number: int, task: Task, outcome: Outcome) -> Row:
    generation = outcome.served
    decoded = outcome.all_new_tokens * task.setting["num_beams"]
    row = {
        "id": example.id,
        "split": example.split,
        "setting": number,
        "seed": task.seed,
        "output": generation.text,
        "finish_reason": generation.finish_reason,
        "new_tokens": generation.new_tokens,
        "prompt_tokens": generation.prompt_tokens,
        "decoded_tokens": decoded,
        "cost": decoded + (generation.prompt_tokens or 0) - generation.cached_tokens,
    }
    if generation.confidence is not None:
        row["confidence"] = generation.confidence
    if generation.think_cut_off is not None:
        row["think_cut_off"] = generation.think_cut_off
        row["think"] = generation.think
    return row


@contextlib.contextmanager
def _naming(example: Mapping[str, Any]) -> Iterator[None]:
    """Puts the example's id into the message of an error."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if "id" not in example:
            raise
        raise ValueError(f"example {example['id']!r}: {error}") from error
