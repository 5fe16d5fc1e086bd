"""The progress bar. It follows the work done, since generations end in bursts and would predict nothing."""

from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from .messages import stream

ProgressCallback = Callable[[float], None]  # is called from time to time with the share of some work that is done
LAYOUT = "{desc}: {percentage:3.0f}%|{bar:10}| {finished:,}/{total:,} finished in {elapsed}, {remaining} left{postfix}"


def no_progress(share: float) -> None:
    """The callback for work whose progress is not shown."""


class Bar(tqdm):
    """Its share counts work, so two generations that are half done count as one. Its number is of finished ones."""

    finished = 0

    def __init__(self, label: str, total: int, show: bool) -> None:
        options: dict[str, Any] = {"bar_format": LAYOUT, "smoothing": 0, "mininterval": 0.5, "miniters": 0}
        super().__init__(desc=label, total=total, disable=not (show and total), file=stream(), **options)

    @property
    def format_dict(self) -> dict[str, Any]:
        return {**super().format_dict, "n": max(self.n, self.finished), "finished": self.finished}

    def skip(self, count: int) -> None:
        """Stored generations took no time, and must not shorten the time left."""
        self.initial = getattr(self, "initial", 0) + count
        self.update(count)
        self.refresh()

    def reach(self, position: float) -> None:
        self.update(max(position - self.n, 0))
