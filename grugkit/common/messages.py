"""Telling the user things, in a terminal or a notebook."""

import contextlib
import difflib
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO

from tqdm import tqdm


def in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def stream() -> TextIO:
    return sys.stdout if in_notebook() else sys.stderr  # a notebook paints stderr red


def say(text: str) -> None:
    tqdm.write(text, file=stream())


def warn(text: str) -> None:
    """Issue a warning that points at the user's line, not at the library's."""
    ours = (f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__)
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and frame.f_code.co_filename.startswith(ours):
        frame = frame.f_back
        level += 1
    warnings.warn(text, stacklevel=level)


def count(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def listed(items: Sequence[str], most: int = 5) -> str:
    """Join the first few items with commas, and say how many more there are."""
    if len(items) <= most:
        return ", ".join(items)
    return f"{', '.join(items[:most])} and {len(items) - most:,} more"


def with_remarks(text: str, remarks: Sequence[str]) -> str:
    if not remarks:
        return text
    return f"{text} ({', '.join(remarks)})"


def import_extra(module: str, purpose: str, extra: str | None = None) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        package = module.replace("_", "-")
        remedy = f"pip install {package}, or grugkit's [{extra or module}] extra"
        raise ImportError(f"{purpose} needs {package}: {remedy}") from None


def suggestion(name: Any, known: Any) -> str:
    """The end of an error message that offers the closest known name, if there is one."""
    close = difflib.get_close_matches(str(name).lower(), list(known), n=1)
    if not close:
        return ""
    return f"; did you mean {close[0]!r}?"


def check_choice(what: str, given: Any, known: Sequence[str]) -> None:
    if given not in known:
        raise ValueError(
            f"{what} must be one of {', '.join(map(repr, known))}, got {given!r}{suggestion(given, known)}"
        )
