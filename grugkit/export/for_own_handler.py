"""The export of a user's own handler: their file under another name, and the wrapper in its place."""

import shutil
from pathlib import Path
from typing import Any

from ..backends.description import Original
from ..backends.own_handler import wrapper
from ..backends.own_handler.settings import ORIGINAL_NAME, wrapper_section
from ..common.fingerprints import file_digest
from ..common.messages import warn
from ..serving.handler import Setting
from .requirements import PINNED_TRANSFORMERS, unlike_pinned


def stage(original: Original, setting: Setting, staged: Path, folder: Path) -> dict[str, Any]:
    """Write the files for `folder`, and return further sections for the config."""
    source = Path(original.source)
    copies = (file for file in (source, source.with_name(ORIGINAL_NAME)) if file.is_file())
    file = next((file for file in copies if file_digest(file) == original.digest), None)
    if file is None:
        raise ValueError(f"{source} has changed or moved since the sweep; load it and sweep again")
    shutil.copyfile(file, staged / ORIGINAL_NAME)
    shutil.copyfile(wrapper.__file__, staged / "handler.py")
    requirements = source.with_name("requirements.txt")
    if requirements.is_file() and source.parent != folder.resolve():
        shutil.copyfile(requirements, staged / requirements.name)
    for reason in unlike_pinned(setting):
        warn(f"The endpoint's transformers {PINNED_TRANSFORMERS} {reason}; serve this export under transformers 5.")
    section = wrapper_section(original, setting)
    if Path(original.folder) == folder.resolve():
        section["folder"] = None
    return {"original": section}
