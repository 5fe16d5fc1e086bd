"""Several runs as one, so that they are ranked, judged and drawn as one is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..common.messages import count
from ..serving.handler import Setting
from ..space import RUN
from .run import Run


@dataclass
class MergedRun(Run):
    """A comparison. Each setting names the run that it comes from under the key `RUN`, a column of the table."""

    variable_name = "comparison"

    weights: dict[str, dict[str, Any]] = field(default_factory=dict)  # columns on each run's weights, by its name

    @property
    def model_label(self) -> str:
        return count(len({setting[RUN] for setting in self.settings}), "run")

    @property
    def origins(self) -> dict[str, str]:
        return {name: origin for name, origin in super().origins.items() if name != RUN}

    def _own_columns(self, setting: Setting) -> Mapping[str, Any]:
        return self.weights.get(setting[RUN], {})
