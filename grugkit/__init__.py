"""Tune text generation settings, confirm the winner on held-out examples, and export the handler that serves it."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Each name loads its module on first use, which keeps `import grugkit` quick.
_MODULES = {
    "load": "model",
    "load_handler": "model",
    "connect": "model",
    "audit": "backends.own_handler.auditing",
    "Range": "space",
    "Model": "model",
    "Profile": "profiles.profile",
    "PROFILES": "builtin_profiles",
    "read_examples": "examples.reading",
    "score": "metrics",
    "Metric": "metrics",
    "judge": "model",
    "tune": "auto_tune",
    "sweep": "sweeps",
    "Results": "results",
    "compare": "comparisons",
    "runs": "comparisons",
}
__all__ = list(_MODULES)

if TYPE_CHECKING:
    from .auto_tune import tune
    from .backends.own_handler.auditing import audit
    from .builtin_profiles import PROFILES
    from .comparisons import compare, runs
    from .examples.reading import read_examples
    from .metrics import Metric, score
    from .model import Model, connect, judge, load, load_handler
    from .profiles.profile import Profile
    from .results import Results
    from .space import Range
    from .sweeps import sweep


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'grugkit' has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
