"""Writing a file, or several files of a folder, all or nothing."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which then takes the place of `path`. After an error the earlier file is as it was."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".grugkit-", dir=path.parent) as scratch:
        draft = Path(scratch) / path.name
        yield draft
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


def files_in(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Give an empty folder to prepare files in, on the same disk as `folder`. An error leaves nothing of it."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; export to a folder")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".grugkit-", dir=folder))
    try:
        (scratch / "new").mkdir()
        yield scratch / "new"
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        for path in made:
            with contextlib.suppress(OSError):  # it is not empty: the export is in it
                path.rmdir()


def abandoned_stagings(folder: Path) -> list[Path]:
    """The staging folders that a killed process left in this folder."""
    found = []
    for scratch in sorted(folder.glob(".grugkit-*")):
        if scratch.is_dir() and all(re.fullmatch(r"new|old-\d+", path.name) for path in scratch.iterdir()):
            found.append(scratch / "new")
    return found


def move_in(staged: Path, folder: Path, last: Sequence[str], remove: Iterable[str] = ()) -> None:
    """Put the staged files in place, ending with `last`, and delete `remove`. An error restores what was there."""
    names = [*(name for name in files_in(staged) if name not in last), *last]
    touched = []
    try:
        for index, name in enumerate([*remove, *names]):
            target = folder / name
            backup = staged.parent / f"old-{index}"
            if os.path.lexists(target):
                _keep_copy(target, backup)
            touched.append((target, backup))
            target.parent.mkdir(parents=True, exist_ok=True)
            if name in names:
                os.replace(staged / name, target)
            else:
                target.unlink()
    except BaseException:
        for target, backup in reversed(touched):
            target.unlink(missing_ok=True)
            if os.path.lexists(backup):
                os.rename(backup, target)
            elif target.parent != folder:
                with contextlib.suppress(OSError):  # it holds other files
                    target.parent.rmdir()
        raise


def _keep_copy(target: Path, backup: Path) -> None:
    """Back up a file and leave it in place, so that even a killed export leaves none missing."""
    try:
        os.link(target, backup, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(target, backup, follow_symlinks=False)
