"""Which files of a folder an export may replace or remove. Its config lists its own, each with a digest."""

from pathlib import Path
from typing import NamedTuple

from ..backends.remote.deployment import FILES, TEMPLATE
from ..common.files import files_in
from ..common.fingerprints import file_digest
from ..serving.checkpoint import holds_model
from ..serving.profile import CONFIG_NAME, read_config
from .checking import CHECKS_NAME
from .plain import pull_request

Digests = dict[str, str]  # by the file's name
ABOUT_THE_DEFAULTS = {CHECKS_NAME, pull_request.NAME, *FILES}  # left over, these would be at odds with new ones


class Changes(NamedTuple):
    owned: Digests  # after the export
    kept: set[str]  # those of them that an earlier export wrote
    to_remove: set[str]


def written_before(folder: Path, overwrite: bool) -> Digests:
    """The files that an earlier export put here."""
    try:
        return read_config(folder / CONFIG_NAME).get("files", {})
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except ValueError as error:
        if overwrite:
            return {}
        raise FileExistsError(
            f"{error} It was left untouched; pass overwrite=True (--overwrite) to replace it."
        ) from None


def plan_changes(staged: Path, folder: Path, earlier: Digests, replaceable: Digests, overwrite: bool) -> Changes:
    """Refuse to replace a file of the user's, unless it is `replaceable` or they asked for that."""
    new = {name: file_digest(staged / name) for name in files_in(staged)}
    present = {name: file_digest(folder / name) for name in {*new, *earlier} if (folder / name).is_file()}
    may_go = set()
    for name, digest in present.items():
        if digest in (earlier.get(name), new.get(name), replaceable.get(name)):
            may_go.add(name)
    in_the_way = sorted(new.keys() & (present.keys() - may_go))
    if in_the_way and not overwrite:
        raise FileExistsError(
            f"{folder} already holds {', '.join(in_the_way)}, which grugkit did not write or which changed since. "
            "Nothing was written. Export to another folder, or pass overwrite=True (--overwrite)."
        )

    to_remove = (ABOUT_THE_DEFAULTS & may_go) - new.keys()
    if holds_model(folder) and not holds_model(staged):  # its tokenizer reads that file
        to_remove.discard(TEMPLATE)
    # A file of the user's stays theirs, even if the export would have written the same bytes.
    users = present.keys() - earlier.keys() - {"handler.py"}
    owned = {name: digest for name, digest in new.items() if name not in users or digest != present[name]}
    kept = may_go - to_remove - users - owned.keys()
    owned |= {name: present[name] for name in kept}
    return Changes(dict(sorted(owned.items())), kept, to_remove)
