"""The export of a user's own handler: their file under another name, and the wrapper in its place."""

import shutil
from pathlib import Path
from typing import Any

from ...common.fingerprints import file_digest
from ...common.messages import warn
from ...serving import penalties
from ...serving.parameters import Setting
from ...serving.profile import CONFIG_NAME, read_config
from ...space import key
from ..local.deployment import PINNED_TRANSFORMERS, unlike_pinned
from ..local.joining import joined
from . import wrapper
from .settings import overrides_for

ORIGINAL_NAME = "original_handler.py"
OPENING = '''"""Serve the handler that lies beside this file, with the tuned defaults of `handler_config.json`.

Whatever a request could set before, it still can. The original handler is unchanged, and does all the rest.
"""
'''


def earlier_export(folder: Path) -> dict[str, Any] | None:
    """The `original` section, if `folder` is an export whose wrapper is still in place."""
    if not (folder / CONFIG_NAME).is_file():
        return None
    config = read_config(folder)
    if config.get("files", {}).get("handler.py") != file_digest(folder / "handler.py"):
        return None
    return config.get("original")


def has_own_handler(folder: Path) -> bool:
    """Whether the folder's handler is, or wraps, one that grugkit did not write."""
    return (folder / "handler.py").is_file() and (
        not (folder / CONFIG_NAME).is_file() or "original" in read_config(folder)
    )


def section(original: dict[str, Any], setting: Setting) -> dict[str, Any]:
    """The part of a handler config that the wrapper reads."""
    kept = ("folder", "home", "temperature_samples", "for_sampling", "sample_request")
    parameters = original["requests"][key(setting)] or original["earlier_parameters"]
    return {
        "file": ORIGINAL_NAME,
        "parameters": parameters,
        "samples": setting["do_sample"],
        **{name: original[name] for name in kept},
        "fields": original.get("fields", []),
        **overrides_for(setting, original.get("facts", {})),
    }


class WrapperDeployment:
    defaults_from = "the handler"

    def __init__(self, original: dict[str, Any]) -> None:
        self.original = original

    def knows(self, setting: Setting) -> bool:
        return key(setting) in self.original["requests"]

    def stage(self, setting: Setting, staged: Path, folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
        """The user's handler.py may give way to the wrapper, since it lives on under another name."""
        original = self.original
        source = Path(original["source"])
        copies = (file for file in (source, source.with_name(ORIGINAL_NAME)) if file.is_file())
        file = next((file for file in copies if file_digest(file) == original["digest"]), None)
        if file is None:
            raise ValueError(f"{source} has changed or moved since the sweep; load it and sweep again")
        shutil.copyfile(file, staged / ORIGINAL_NAME)
        (staged / "handler.py").write_text(joined(OPENING, [Path(penalties.__file__), Path(wrapper.__file__)]), "utf-8")
        requirements = source.with_name("requirements.txt")
        if requirements.is_file() and source.parent != folder.resolve():
            shutil.copyfile(requirements, staged / requirements.name)
        for reason in unlike_pinned(setting):
            warn(f"The endpoint's transformers {PINNED_TRANSFORMERS} {reason}; serve this export under transformers 5.")
        config = section(original, setting)
        if Path(original["folder"]) == folder.resolve():
            config["folder"] = None
        return {"original": config}, {"handler.py": original["digest"]}
