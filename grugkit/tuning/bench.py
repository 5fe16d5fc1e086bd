"""Measuring settings on examples: look up what is stored, generate the rest, and score it all."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from ..backends.protocol import Backend, Generation, Task
from ..common.fingerprints import fingerprint
from ..common.messages import count, progress_bar, say
from ..examples.splits import Example
from ..metrics import Metric
from ..serving.parameters import Setting
from .store import Store

WINDOW = 16_384  # tasks in hand at a time, so that memory does not grow with the examples


class Bench:
    def __init__(
        self, backend: Backend, store: Store, metrics: Sequence[Metric], seed: int, samples: int, progress: bool
    ) -> None:
        self.backend, self.store, self.metrics = backend, store, metrics
        self.seed, self.samples, self.progress = seed, samples, progress
        self.made: set[str] = set()  # so that this sweep's own generations do not count as reused
        self.reused = 0

    def rehearse(self, examples: Sequence[Example], settings: Sequence[Setting]) -> list[Any]:
        """Fail now on whatever would fail later. Returns the ids of the inputs that get shortened."""
        longest = max(settings, key=lambda setting: setting.get("max_new_tokens", 0))
        for setting in settings:
            with _naming(examples[0]):
                self.backend.shortens(task := self._task(examples[0], setting))
            self.backend.check(task)
        shortened = []
        for example in examples:
            with _naming(example):
                shortened += [example.id] * self.backend.shortens(self._task(example, longest))
        return shortened

    def measure(
        self, examples: Sequence[Example], settings: Mapping[int, Setting], label: str, as_served: bool = False
    ) -> list[dict]:
        """A row for each generation."""
        draws = [(n, s, sample) for n, s in settings.items() for sample in range(self.samples if s["do_sample"] else 1)]
        by_length = sorted(examples, key=lambda example: len(str(example.columns["input"])))
        rows: dict[Any, list[dict]] = {example.id: [] for example in examples}
        too_big: list[Any] = []
        size = max(WINDOW // len(draws), 1)
        with (
            progress_bar(label, len(examples) * len(draws), self.progress and bool(examples)) as bar,
            self._interruptible(),
        ):
            for start in range(0, len(examples), size):
                tasks, keys = {}, {}
                for example in by_length[start : start + size]:
                    with _naming(example):
                        for number, setting, sample in draws:
                            task = self._task(example, setting, sample, as_served)
                            tasks[task], keys[task] = (example, number), self.backend.key(task)
                found = self._fetch(keys, bar)
                too_big += [task.example["id"] for task in tasks if task not in found]
                scores: dict[tuple[Any, str], dict[str, float]] = {}
                for task, (example, number) in () if too_big else tasks.items():
                    rows[example.id].append(self._row(example, number, task, found[task], scores))
        if too_big:
            raise MemoryError(
                "out of memory even one generation at a time, on example "
                f"{', '.join(map(repr, dict.fromkeys(too_big)))}. "
                "Drop or shorten it (max_input_tokens in the profile), or use fewer beams or new tokens."
                + (" The other examples are stored." if self.store.path else "")
            )
        return [row for example_rows in rows.values() for row in example_rows]

    def _task(self, example: Example, setting: Setting, sample: int = 0, as_served: bool = False) -> Task:
        seed = int(fingerprint(self.seed, example.key, sample)[:8], 16) >> 1 if setting["do_sample"] else None
        return Task(example.columns, setting, seed, as_served)

    def _fetch(self, keys: Mapping[Task, str], bar: Any) -> dict[Task, Generation]:
        """Each task's generation. New ones are stored as their example finishes."""
        records = self.store.generations(set(keys.values()))
        uses = Counter(keys.values())
        todo = list({key: task for task, key in keys.items() if key not in records}.values())
        self.reused += len(records.keys() - self.made)
        stored = sum(uses[key] for key in records)
        bar.initial = getattr(bar, "initial", 0) + stored  # they took no time, and must not shorten the time left
        bar.update(stored)
        running = Counter(task.example["id"] for task in todo)
        unsaved: dict[Any, dict[str, Any]] = defaultdict(dict)
        try:
            for task, generation in self.backend.run(todo) if todo else ():
                name, key = task.example["id"], keys[task]
                records[key] = unsaved[name][key] = generation.record
                self.made.add(key)
                running[name] -= 1
                if not running[name]:
                    self.store.add_generations(unsaved[name])
                    del unsaved[name]
                bar.update(uses[key])
        finally:
            if unsaved:
                self.store.add_generations({key: value for part in unsaved.values() for key, value in part.items()})
        return {task: self.backend.restore(task, records[key]) for task, key in keys.items() if key in records}

    def _row(self, example: Example, number: int, task: Task, generation: Generation, scores: dict) -> dict[str, Any]:
        scored = (example.id, generation.text)
        if scored not in scores:  # settings often agree
            scores[scored] = {metric.name: metric(generation.text, example.columns) for metric in self.metrics}
        return {
            "id": example.id,
            "split": example.split,
            "setting": number,
            "seed": task.seed,
            "output": generation.text,
            "finish_reason": generation.finish_reason,
            "new_tokens": generation.new_tokens,
            **({} if generation.think_cut_off is None else {"think_cut_off": generation.think_cut_off}),
            **scores[scored],
        }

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
    except (ValueError, TypeError, TemplateError) as error:
        raise ValueError(f"example {example.id!r}: {error}") from error
