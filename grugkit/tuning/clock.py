"""The time budget of `tune`, and its progress bar."""

import contextlib
import math
import time
from collections.abc import Iterator

from tqdm import tqdm

from ..common.progress import SparingBar, time_left


class Clock:
    def __init__(self, minutes: float | None, show: bool) -> None:
        self.start = time.monotonic()
        self.seconds = math.inf if minutes is None else 60 * minutes
        self.show = show
        self.bar = tqdm(disable=True)

    @property
    def has_budget(self) -> bool:
        return self.seconds < math.inf

    @property
    def spent(self) -> float:
        return time.monotonic() - self.start

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    @contextlib.contextmanager
    def shown(self, first_step: str) -> Iterator[None]:
        layout = "{desc}: {percentage:3.0f}%|{bar:10}|{postfix}"
        with SparingBar(first_step, 1, self.show, layout) as self.bar:
            yield
            self.tell("Done", 1)

    def tell(self, step: str, share: float = 0) -> None:
        """Show the step in the bar. `share` is about how much work is done, and counts only without a budget."""
        if self.bar.disable:
            return
        spent = self.spent
        left = time_left(spent, share)
        if share < 1 and self.has_budget:
            share = min(spent / self.seconds, 0.99)
            left = f", about {tqdm.format_interval(max(self.left, 0))} left"
        self.bar.set_postfix_str(f"{tqdm.format_interval(spent)} so far{left}", refresh=False)
        self.bar.set_description_str(step, refresh=step != self.bar.desc)
        self.bar.update(max(share - self.bar.n, 0))
