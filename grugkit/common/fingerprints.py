"""Hashes of plain data that are the same in every process and release."""

import hashlib
import json
from pathlib import Path
from typing import Any


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def unit_interval(*parts: Any) -> float:
    """A number in [0, 1) that looks random and depends on `parts` alone."""
    return int(fingerprint(*parts)[:12], 16) / 16**12


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
