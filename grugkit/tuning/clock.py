"""The time budget of `tune`, and its progress bar."""

import contextlib
import math
import time
from collections.abc import Iterator

from tqdm import tqdm

from ..common.messages import stream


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
        options = {"bar_format": layout, "mininterval": 0.5, "miniters": 0}
        with tqdm(desc=first_step, total=1, disable=not self.show, file=stream(), **options) as self.bar:
            yield
            self.tell("Done", 1)

    def tell(self, step: str, share: float = 0) -> None:
        """`share` is about how much of the work is done, which counts only without a budget."""
        if self.bar.disable:
            return
        spent = self.spent
        if share < 1 and self.has_budget:
            share = min(spent / self.seconds, 0.99)
        left = tqdm.format_interval(spent / share - spent) if share else "?"
        self.bar.set_postfix_str(f"{tqdm.format_interval(spent)} so far, about {left} left", refresh=False)
        self.bar.set_description_str(step, refresh=step != self.bar.desc)
        self.bar.update(max(share - self.bar.n, 0))
