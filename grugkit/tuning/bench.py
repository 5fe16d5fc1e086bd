"""Measuring settings on examples: look up what is stored, generate the rest, and score it all."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..backends.protocol import Backend, Generation, Task
from ..common.fingerprints import fingerprint
from ..common.messages import count, say
from ..common.progress import Bar
from ..evidence.run import Run
from ..examples.splits import Example
from ..metrics import Metric
from ..serving.parameters import Setting
from ..space import Labels, prompt_of
from .scoring import Row, Scorer
from .store import Store
from .tally import Tally

Done = tuple[Task, Generation]
REPLAYS = 2  # for each side of a verdict
WINDOW = 16_384  # tasks in hand at a time, so that memory does not grow with the examples


class Bench:
    def __init__(
        self, backend: Backend, store: Store, metrics: Sequence[Metric], seed: int, samples: int, progress: bool
    ) -> None:
        self.backend, self.store, self.scorer = backend, store, Scorer(metrics, store, samples)
        self.seed, self.samples, self.progress = seed, samples, progress
        self.made: set[str] = set()  # so that this sweep's own generations do not count as reused
        self.reused: set[str] = set()

    def rehearse(self, examples: Sequence[Example], settings: Sequence[Setting]) -> list[Any]:
        """Fail now on whatever would fail later. Returns the ids of the inputs that get shortened."""
        by_length = sorted(settings, key=lambda setting: setting.get("max_new_tokens", 0))
        longest = {repr(prompt_of(setting)): setting for setting in by_length}.values()  # under each prompt
        for setting in settings:
            with _naming(examples[0]):
                self.backend.shortens(task := self._task(examples[0], setting))
            self.backend.check(task)
        shortened = []
        for example in examples:
            with _naming(example):
                shortened += [example.id] * max(self.backend.shortens(self._task(example, each)) for each in longest)
        return shortened

    def measure(self, run: Run, examples: Sequence[Example], settings: Mapping[int, Setting], label: str) -> list[Row]:
        """A row for each generation. Under a simultaneous verdict, these are the rows that judge."""
        as_served = run.simultaneous and run.options["as_served"]
        return self._measure(run, examples, settings, label, lambda task, _: replace(task, as_served=as_served))

    def hold_out(
        self, run: Run, examples: Sequence[Example], settings: Mapping[int, Setting]
    ) -> tuple[list[Row], dict[int, list[bool]]]:
        """The rows for a verdict, and for each setting that ran in batches whether a few replays agreed."""
        batched: dict[tuple[Any, int | None, int], Task] = {}

        def chosen(task: Task, number: int) -> Task:
            served = replace(task, as_served=True)
            if run.options["as_served"] or not self.backend.batches(task):
                return served
            keys = [self.backend.key(task), self.backend.key(served)]
            if list(self.store.generations(keys)) == keys[1:]:
                return served
            batched[task.example["id"], task.seed, number] = served
            return task

        rows = self._measure(run, examples, settings, "Confirming", chosen)
        replays: dict[Task, Row] = {}
        for number in settings:
            pairs = ((batched.get((r["id"], r["seed"], number)), r) for r in rows if r["setting"] == number)
            replays |= dict([(task, row) for task, row in pairs if task][:REPLAYS])
        agreed: dict[int, list[bool]] = {row["setting"]: [] for row in replays.values()}
        with Bar("Replaying", len(replays), self.progress) as bar, self._interruptible():
            for task, generation in self._fetch({task: self.backend.key(task) for task in replays}, bar):
                agreed[replays[task]["setting"]].append(generation.text == replays[task]["output"])
        return rows, agreed

    def _measure(
        self,
        run: Run,
        examples: Sequence[Example],
        settings: Mapping[int, Setting],
        label: str,
        adapt: Callable[[Task, int], Task],
    ) -> list[Row]:
        filled = {number: run.filled(setting) for number, setting in settings.items()}
        draws = [(n, s, sample) for n, s in filled.items() for sample in range(self.samples if s["do_sample"] else 1)]
        by_length = sorted(examples, key=lambda example: len(str(example.columns["input"])))
        rows: dict[Any, list[Row]] = {example.id: [] for example in examples}
        too_big: list[Any] = []
        size, labels = max(WINDOW // len(draws), 1), Labels(list(settings.values()), run.names)
        tally = Tally(self.scorer, settings, [number for number, _, _ in draws], labels)
        with Bar(label, len(examples) * len(draws), self.progress) as bar, self._interruptible():
            for start in range(0, len(examples), size):
                places, keys = {}, {}
                for example in by_length[start : start + size]:
                    with _naming(example):
                        for number, setting, sample in draws:
                            task = adapt(self._task(example, setting, sample), number)
                            places[task], keys[task] = (example, number), self.backend.key(task)
                found = self._scored(self._fetch(keys, bar), places, tally, bar)
                too_big += [task.example["id"] for task in places if task not in found]
                for task in () if too_big else places:
                    rows[task.example["id"]].append(found[task])
        if too_big:
            raise MemoryError(
                "out of memory even one generation at a time, on example "
                f"{', '.join(map(repr, dict.fromkeys(too_big)))}. "
                "Drop or shorten it (max_input_tokens in the profile), or use fewer beams or new tokens."
                + (" The other examples are stored." if self.store.path else "")
            )
        return [row for example_rows in rows.values() for row in example_rows]

    def _task(self, example: Example, setting: Setting, sample: int = 0) -> Task:
        seed = int(fingerprint(self.seed, example.key, sample)[:8], 16) >> 1 if setting["do_sample"] else None
        return Task(example.columns, setting, seed)

    def _scored(
        self, coming: Generator[Done, None, None], places: Mapping[Task, tuple[Example, int]], tally: Tally, bar: Bar
    ) -> dict[Task, Row]:
        """If a metric fails, the rest is still generated and stored, so that the mended sweep need not wait."""
        rows, failure = {}, None
        with contextlib.closing(coming):
            for task, generation in coming:
                rows[task] = tally.row(*places[task], task, generation)
                if tally.due and not failure:
                    try:
                        tally.score()
                    except ValueError as error:
                        failure = error
                    bar.set_postfix_str(tally.leader(), refresh=False)
        if failure:
            raise failure
        tally.score()
        bar.set_postfix_str(tally.leader(), refresh=False)
        return rows

    def _fetch(self, keys: Mapping[Task, str], bar: Bar) -> Generator[Done, None, None]:
        """Each task with its generation: the stored ones, and then new ones, which are stored as they finish."""
        records = self.store.generations(set(keys.values()))
        self.reused |= records.keys() - self.made
        waiting: dict[str, list[Task]] = {}
        for task, key in keys.items():
            if key in records:
                bar.skip(1)
                yield task, self.backend.restore(task, records[key])
            else:
                waiting.setdefault(key, []).append(task)
        if not waiting:
            return
        start, size = bar.n, sum(map(len, waiting.values()))
        with self.store.adding() as add:

            def pulse(share: float) -> None:
                add({})
                bar.reach(start + share * size)

            for first, generation in self.backend.run([tasks[0] for tasks in waiting.values()], pulse):
                add({keys[first]: generation.record})
                self.made.add(keys[first])
                for task in waiting[keys[first]]:
                    bar.finished += 1
                    yield task, generation
        bar.reach(start + size)

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            if self.store.path and self.backend.identity.name:
                say(
                    f"\nInterrupted. {count(len(self.made), 'new generation')} saved in {self.store.path}; run the "
                    "same call again to resume."
                )
            else:
                say("\nInterrupted. A sweep resumes only with a store, and a model loaded from the Hub or a folder.")
            raise


@contextlib.contextmanager
def _naming(example: Example) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"example {example.id!r}: {error}") from error
