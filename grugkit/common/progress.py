"""The progress bar. It shows the share of work done, since generations finish in bursts."""

from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from .messages import in_notebook, stream

ProgressCallback = Callable[[float], None]  # is called from time to time with the share of some work that is done
LAYOUT = "{desc}: {percentage:3.0f}%|{bar:10}| {finished:,}/{total:,} finished in {elapsed}{left}{postfix}"
SOUND_SHARE = 0.15  # of the work. Before that, loading and warming up would make an estimate far too long.
SOUND_SECONDS = 5
LONG_SECONDS = 120  # after which a far smaller share will do
FIRST_LOG_SECONDS = 30


def no_progress(share: float) -> None:
    """The callback for work whose progress is not shown."""


def time_left(spent: float, share: float) -> str:
    """The estimate that ends a bar's text. It is empty until enough is done to make one."""
    is_sound = (share >= SOUND_SHARE and spent >= SOUND_SECONDS) or (
        share >= SOUND_SHARE / 10 and spent >= LONG_SECONDS
    )
    if not is_sound or share >= 1:
        return ""
    return f", about {tqdm.format_interval(spent / share - spent)} left"


class SparingBar(tqdm):
    """A progress bar that does not flood a log: there it redraws for a new label, at its end, and ever more rarely."""

    def __init__(self, label: str, total: int, show: bool, layout: str) -> None:
        self._is_in_a_log = not (in_notebook() or stream().isatty())
        self._next_draw = 0.0  # in seconds from its start
        self._drawn_label = label
        options: dict[str, Any] = {"bar_format": layout, "smoothing": 0, "mininterval": 0.5, "miniters": 0}
        super().__init__(desc=label, total=total, disable=not (show and total), file=stream(), **options)

    def refresh(self, *arguments: Any, **options: Any) -> Any:
        if self.disable:
            return None
        spent = self.format_dict["elapsed"]
        if self._is_in_a_log and spent < self._next_draw and self.desc == self._drawn_label:
            return None
        self._next_draw = max(2 * spent, FIRST_LOG_SECONDS)
        self._drawn_label = self.desc
        return super().refresh(*arguments, **options)


class Bar(SparingBar):
    """A progress bar of generations. Its percentage counts unfinished work too, and its number only finished ones."""

    finished = 0

    def __init__(self, label: str, total: int, show: bool) -> None:
        super().__init__(label, total, show, LAYOUT)

    @property
    def format_dict(self) -> dict[str, Any]:
        values = super().format_dict
        done = max(self.n, self.finished)
        stored = values.get("initial", 0)
        share = (done - stored) / max(self.total - stored, 1)
        return {**values, "n": done, "finished": self.finished, "left": time_left(values.get("elapsed", 0), share)}

    def skip(self, count: int) -> None:
        """Count generations that came from the store, without shortening the estimate of the time left."""
        self.initial = getattr(self, "initial", 0) + count
        self.update(count)
        self._next_draw = 0
        self.refresh()

    def reach(self, position: float) -> None:
        self.update(max(position - self.n, 0))
