"""Evaluating settings on examples: look up the stored generations, generate the rest, and score them all."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..backends.candidates import Outcome, candidate_tasks, outcome_of
from ..backends.protocol import Backend, Generation, Task
from ..common.fingerprints import fingerprint
from ..common.messages import count, in_notebook, say
from ..common.progress import Bar
from ..evidence.run import Row, Run
from ..examples.sameness import Example
from ..examples.splits import TUNING
from ..metrics import Metric
from ..serving.parameters import Setting
from ..space import Labels, prompt_of
from .scoring import ScoreBuffer, Scorer
from .store import Store

Settings = Mapping[int, Setting]  # by their number in the run
Keys = Mapping[Task, str]  # in the store
REPLAYS = 2  # for each setting of a verdict
MOST_TASKS = 16_384  # in hand at a time, so that memory does not grow with the examples


class Evaluator:
    def __init__(
        self, backend: Backend, store: Store, metrics: Sequence[Metric], seed: int, samples: int, progress: bool
    ) -> None:
        self.backend = backend
        self.store = store
        self.scorer = Scorer(metrics, store, samples)
        self.seed = seed
        self.samples = samples
        self.progress = progress
        self.generated: set[str] = set()  # store keys
        self.reused: set[str] = set()  # those that were in the store before this sweep

    def validate(self, examples: Sequence[Example], settings: Sequence[Setting]) -> list[Any]:
        """Fail now on whatever would fail later. Returns the ids of the inputs that get shortened."""
        for setting in settings:
            task = self._task(examples[0], setting)
            with _naming(examples[0]):
                self.backend.shortens(task)
            self.backend.batches(task)

        # For each prompt, the setting with the most new tokens leaves the least room for the input.
        by_length = sorted(settings, key=lambda setting: setting.get("max_new_tokens", 0))
        longest = {repr(prompt_of(setting)): setting for setting in by_length}
        shortened = []
        for example in examples:
            with _naming(example):
                answers = [self.backend.shortens(self._task(example, setting)) for setting in longest.values()]
            if any(answers):
                shortened.append(example.id)
        return shortened

    def recognise(self, examples: Sequence[Example], settings: Sequence[Setting]) -> list[str]:
        """Have the back end settle which stored generations are its own. Returns what the user should know of that."""
        tasks = (self._task(example, setting) for setting in settings for example in examples)
        return self.backend.recognise(self.store, list(itertools.islice(tasks, MOST_TASKS)))

    def evaluate(self, run: Run, examples: Sequence[Example], settings: Settings, label: str) -> list[Row]:
        """A scored row for each generation. `label` heads the progress bar."""
        as_served = run.verdict_split == TUNING and run.options["as_served"]  # then these rows also give the verdict
        return self._evaluate(run, examples, settings, label, lambda _: as_served)

    def evaluate_held_out(
        self, run: Run, examples: Sequence[Example], settings: Settings
    ) -> tuple[list[Row], dict[int, list[bool]]]:
        """The rows for a verdict. Also, for each setting that ran in 16-bit batches, whether a few replays agreed."""

        def runs_as_served(task: Task) -> bool:
            if run.options["as_served"] or not self.batch_can_change(task):
                return True
            served_key = self.backend.key(replace(task, as_served=True))
            stored = self.store.generations([self.backend.key(task), served_key])
            return list(stored) == [served_key]

        rows = self._evaluate(run, examples, settings, "Confirming", runs_as_served)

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
        keys = {task: self._keys(task) for task in to_replay}
        with Bar("Replaying", sum(map(len, keys.values())), self.progress) as bar, self._interruptible():
            for task, outcome in self._outcomes(keys, bar):
                row = to_replay[task]
                agreed[row["setting"]].append(outcome.served.text == row["output"])
        return rows, agreed

    def texts(self, tasks: Sequence[Task], label: str) -> list[str]:
        """What is served for each task, from the store or generated now, with no scoring."""
        keys = {task: self._keys(task) for task in tasks}
        with Bar(label, sum(map(len, keys.values())), self.progress) as bar, self._interruptible():
            outcomes = dict(self._outcomes(keys, bar))
        if len(outcomes) < len(tasks):
            raise MemoryError(
                self._out_of_memory_message([task.example["id"] for task in tasks if task not in outcomes])
            )
        return [outcomes[task].served.text for task in tasks]

    def batch_can_change(self, task: Task) -> bool:
        """Whether the task would run in a batch whose rounding can change its text."""
        return self.backend.identity.rounds_in_batches and self.backend.batches(task)

    def _evaluate(
        self, run: Run, examples: Sequence[Example], settings: Settings, label: str, as_served: Callable[[Task], bool]
    ) -> list[Row]:
        draws = []  # one for each row of an example
        for number, setting in settings.items():
            samples = self.samples if setting["do_sample"] else 1
            draws += [(number, run.with_shots(setting), sample) for sample in range(samples)]
        labels = Labels(list(settings.values()), run.names)
        buffer = ScoreBuffer(self.scorer, [number for number, _, _ in draws], lambda number: labels(settings[number]))
        by_length = sorted(examples, key=lambda example: len(str(example.columns["input"])))
        per_example = sum(setting.get("candidates", 1) for _, setting, _ in draws)
        chunk_size = max(MOST_TASKS // per_example, 1)

        rows: dict[Any, list[Row]] = {example.id: [] for example in examples}
        out_of_memory = []
        with Bar(label, len(examples) * per_example, self.progress) as bar, self._interruptible():
            for start in range(0, len(examples), chunk_size):
                origins: dict[Task, tuple[Example, int]] = {}
                keys = {}
                for example in by_length[start : start + chunk_size]:
                    with _naming(example):
                        for number, setting, sample in draws:
                            task = self._task(example, setting, sample)
                            if as_served(task):
                                task = replace(task, as_served=True)
                            origins[task] = (example, number)
                            keys[task] = self._keys(task)
                scored = self._generate_and_score(keys, origins, buffer, bar)
                for task, (example, _) in origins.items():
                    if task in scored:
                        rows[example.id].append(scored[task])
                    else:
                        out_of_memory.append(example.id)

        if out_of_memory:
            raise MemoryError(self._out_of_memory_message(out_of_memory))
        return [row for example_rows in rows.values() for row in example_rows]

    def _task(self, example: Example, setting: Setting, sample: int = 0) -> Task:
        """The seed depends on the example and not on the setting, so that all settings meet the same luck."""
        seed = None
        if setting["do_sample"]:
            seed = int(fingerprint(self.seed, example.key, sample)[:8], 16) >> 1
        return Task(example.columns, setting, seed)

    def _keys(self, task: Task) -> Keys:
        return {candidate: self.backend.key(candidate) for candidate in candidate_tasks(task)}

    def _generate_and_score(
        self, keys: Mapping[Task, Keys], origins: Mapping[Task, tuple[Example, int]], buffer: ScoreBuffer, bar: Bar
    ) -> dict[Task, Row]:
        """If a metric fails, the rest is still generated and stored, so that the mended sweep need not wait."""
        scored: dict[Task, Row] = {}
        failure = None
        with contextlib.closing(self._outcomes(keys, bar)) as outcomes:
            for task, outcome in outcomes:
                example, number = origins[task]
                buffer.add(task, _row(example, number, task, outcome))
                if buffer.is_full and not failure:
                    try:
                        scored |= buffer.flush()
                    except ValueError as error:
                        failure = error
                    bar.set_postfix_str(buffer.leader(), refresh=False)
        if failure:
            raise failure
        scored |= buffer.flush()
        bar.set_postfix_str(buffer.leader(), refresh=False)
        return scored

    def _outcomes(self, keys: Mapping[Task, Keys], bar: Bar) -> Generator[tuple[Task, Outcome], None, None]:
        """Each task as soon as all of its candidates are there."""
        owners = {candidate: task for task, candidates in keys.items() for candidate in candidates}
        all_keys = {candidate: keys[task][candidate] for candidate, task in owners.items()}
        finished: dict[Task, dict[Task, Generation]] = defaultdict(dict)
        with contextlib.closing(self._generate(all_keys, bar)) as generations:
            for candidate, generation in generations:
                task = owners[candidate]
                finished[task][candidate] = generation
                if len(finished[task]) == len(keys[task]):
                    own = finished.pop(task)
                    yield task, outcome_of(task, [own[each] for each in keys[task]])

    def _generate(self, keys: Keys, bar: Bar) -> Generator[tuple[Task, Generation], None, None]:
        """Each task with its generation: the stored ones, and then new ones, which are stored as they finish."""
        records = self.store.generations(set(keys.values()))
        records |= self._from_earlier_releases({task: key for task, key in keys.items() if key not in records})
        self.reused |= records.keys() - self.generated
        stored = sum(key in records for key in keys.values())
        if stored:
            bar.skip(stored)
        missing: dict[str, list[Task]] = defaultdict(list)  # tasks with one key share one generation
        for task, key in keys.items():
            if key in records:
                yield task, self.backend.restore(task, records[key])
            else:
                missing[key].append(task)
        if not missing:
            return

        start = bar.n
        size = sum(len(tasks) for tasks in missing.values())
        with self.store.writer() as writer:

            def on_progress(share: float) -> None:
                writer.write_if_due()
                bar.reach(start + share * size)

            for done, generation in self.backend.run([tasks[0] for tasks in missing.values()], on_progress):
                key = keys[done]
                writer.add(key, generation.record)
                self.generated.add(key)
                for task in missing[key]:
                    bar.finished += 1
                    yield task, generation
        bar.reach(start + size)

    def _from_earlier_releases(self, keys: Keys) -> dict[str, Any]:
        """Their generations hold, except those that a stop string ended before the answer began."""
        earlier = {task: self.backend.earlier_key(task) for task in keys}
        stored = self.store.generations({key for key in earlier.values() if key})
        records = {}
        for task, key in earlier.items():
            if key and key in stored:
                generation = self.backend.restore(task, stored[key])
                if generation.text or generation.finish_reason == "length":
                    records[keys[task]] = stored[key]
        return records

    def _out_of_memory_message(self, ids: list[Any]) -> str:
        message = (
            f"out of memory even one generation at a time, on example {', '.join(map(repr, dict.fromkeys(ids)))}. "
            "Drop or shorten it (max_input_tokens in the profile), or use fewer beams or new tokens."
        )
        if self.store.path:
            message += " The other examples are stored."
        return message

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        """An interrupt ends in advice on how to resume, and not in the traceback of a forward call."""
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
    row = {
        "id": example.id,
        "split": example.split,
        "setting": number,
        "seed": task.seed,
        "output": generation.text,
        "finish_reason": generation.finish_reason,
        "new_tokens": generation.new_tokens,
        "prompt_tokens": generation.prompt_tokens,
        "cost": outcome.all_new_tokens * task.setting["num_beams"],
    }
    if generation.think_cut_off is not None:
        row["think_cut_off"] = generation.think_cut_off
        row["think"] = generation.think
    return row


@contextlib.contextmanager
def _naming(example: Example) -> Iterator[None]:
    """Puts the example's id into the message of an error."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"example {example.id!r}: {error}") from error
