"""Writing a file whole or not at all."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which then takes the place of `path`. After an error the earlier file is as it was."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".grugkit-", dir=path.parent) as scratch:
        yield (draft := Path(scratch) / path.name)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
