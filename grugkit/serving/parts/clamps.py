"""Moving a request's value into the range that the profile allows."""

import contextlib
from typing import Any

from ..core import PARTS, EndpointHandler


class Clamps(EndpointHandler):
    serves = {"clamps"}

    def checked(self, name: str, value: Any) -> Any:
        if name in self.profile.get("clamps", {}):
            with contextlib.suppress(ValueError):  # it is no number, which the next step says
                value = clamp(float(str(value)), *self.profile["clamps"][name])
        return super().checked(name, value)


def clamp(value: float, low: float | None, high: float | None) -> float:
    if low is not None and value < low:
        return low
    if high is not None and value > high:
        return high
    return value


PARTS.append(Clamps)
