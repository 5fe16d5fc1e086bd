"""Measuring settings on examples: look up what is stored, generate the rest, and score it all."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError

from ..backends.protocol import Model, Task
from ..common.fingerprints import fingerprint
from ..common.messages import count, progress_bar, say
from ..examples.splits import Case
from ..metrics import Metric
from ..serving.parameters import Setting
from .store import Store

WINDOW = 16_384  # jobs in hand at a time, so that memory does not grow with the examples
SIXTEEN_BIT = "held-out examples in a 16-bit type run one at a time, as they are served"


class Order(NamedTuple):
    """One generation to be measured."""

    case: Case
    number: int  # of the setting
    task: Task
    job: Any
    key: str


class Bench:
    def __init__(
        self,
        model: Model,
        engine: Any,
        store: Store,
        metrics: Sequence[Metric],
        seed: int,
        samples: int,
        progress: bool,
    ) -> None:
        self.model, self.engine, self.store, self.metrics = model, engine, store, metrics
        self.seed, self.samples, self.progress = seed, samples, progress
        self.prefix = model.store_prefix()
        self.made: set[str] = set()  # so that this sweep's own generations do not count as reused
        self.reused = 0

    def rehearse(self, cases: Sequence[Case], settings: Sequence[Setting]) -> list[Any]:
        """Fail now on whatever would fail later. Returns the ids of the inputs that get shortened."""
        longest = max(settings, key=lambda setting: setting.get("max_new_tokens", 0))
        for setting in settings:
            self.engine.obstacle(self._order(cases[0], 0, setting, 0).job)
        return [case.id for case in cases if self.model.is_shortened(self._order(case, 0, longest, 0).job)]

    def measure(
        self, cases: Sequence[Case], settings: Mapping[int, Setting], label: str, as_served: bool = False
    ) -> list[dict]:
        """A row for each generation. `as_served` rules out the rounding that batches bring in 16-bit types."""
        alone = SIXTEEN_BIT if as_served and self.model.identity.dtype != "float32" else None
        draws = [(n, s, sample) for n, s in settings.items() for sample in range(self.samples if s["do_sample"] else 1)]
        by_length = sorted(cases, key=lambda case: len(str(case.example["input"])))
        rows: dict[Any, list[dict]] = {case.id: [] for case in cases}
        too_big: list[Any] = []
        size = max(WINDOW // len(draws), 1)
        with progress_bar(label, len(cases) * len(draws), self.progress and bool(cases)) as bar, self._interruptible():
            for start in range(0, len(cases), size):
                orders = [self._order(case, *draw, alone) for case in by_length[start : start + size] for draw in draws]
                values = self._fetch(orders, alone, bar)
                too_big += [order.case.id for order in orders if order.key not in values]
                scores: dict[tuple[Any, str], dict[str, float]] = {}
                for order in () if too_big else orders:
                    rows[order.case.id].append(self._row(order, values[order.key], scores))
        if too_big:
            raise MemoryError(
                "out of memory even one generation at a time, on example "
                f"{', '.join(map(repr, dict.fromkeys(too_big)))}. "
                "Drop or shorten it (max_input_tokens in the profile), or use fewer beams or new tokens."
                + (" The other examples are stored." if self.store.path else "")
            )
        return [row for case_rows in rows.values() for row in case_rows]

    def _order(self, case: Case, number: int, setting: Setting, sample: int, alone: str | None = None) -> Order:
        seed = int(fingerprint(self.seed, case.key, sample)[:8], 16) >> 1 if setting["do_sample"] else None
        try:
            task = Task(self.model.given(case.example), setting, seed)
            job = self.model.job(task)
        except (ValueError, TypeError, TemplateError) as error:
            raise ValueError(f"example {case.id!r}: {error}") from error
        return Order(case, number, task, job, fingerprint(self.prefix, self.model.job_key(job), bool(alone)))

    def _fetch(self, orders: list[Order], alone: str | None, bar: Any) -> dict[str, Any]:
        """Each order's generation by its key. New ones are stored as their example finishes."""
        values = self.store.generations({order.key for order in orders})
        uses = Counter(order.key for order in orders)
        todo = list({order.key: order for order in orders if order.key not in values}.values())
        self.reused += len(values.keys() - self.made)
        stored = sum(uses[key] for key in values)
        bar.initial = getattr(bar, "initial", 0) + stored  # they took no time, and must not shorten the time left
        bar.update(stored)
        running = Counter(order.case.id for order in todo)
        unsaved: dict[Any, dict[str, Any]] = defaultdict(dict)

        def deliver(index: int, value: Any) -> None:
            case, key = todo[index].case, todo[index].key
            values[key] = unsaved[case.id][key] = value
            self.made.add(key)
            running[case.id] -= 1
            if not running[case.id]:
                self.store.add_generations(unsaved[case.id])
                del unsaved[case.id]
            bar.update(uses[key])

        try:
            if todo:
                self.engine.run([order.job for order in todo], deliver, alone)
        finally:
            if unsaved:
                self.store.add_generations({key: value for part in unsaved.values() for key, value in part.items()})
        return values

    def _row(self, order: Order, value: Any, scores: dict[tuple[Any, str], dict[str, float]]) -> dict[str, Any]:
        case, reading = order.case, self.model.read(order.job, value)
        scored = (case.id, reading["output"])
        if scored not in scores:  # settings often agree
            scores[scored] = {metric.name: metric(reading["output"], case.example) for metric in self.metrics}
        return {
            "id": case.id,
            "split": case.split,
            "setting": order.number,
            "seed": order.task.seed,
            **reading,
            **scores[scored],
        }

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            if self.store.path and self.model.identity.name:
                say(
                    f"\nInterrupted. {count(len(self.made), 'new generation')} saved in {self.store.path}; run the "
                    "same call again to resume."
                )
            else:
                say("\nInterrupted. A sweep resumes only with a store, and a model loaded from the Hub or a folder.")
            raise
