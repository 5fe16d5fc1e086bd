"""Which files of a folder an export may replace or remove.

An export owns a file only if it made that file for itself, and lists those in tuning.json, each with a digest. Without
`overwrite`, it touches no other file. It never leaves a folder that would serve something else than was measured.
"""

import contextlib
import itertools
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from ..backends.checkpoint import holds_model
from ..backends.description import Identity
from ..backends.own_handler.settings import ORIGINAL_NAME
from ..common.files import abandoned_stagings, files_in
from ..common.fingerprints import file_digest, fingerprint
from ..evidence.run import Run
from ..formats import CONFIG_NAME, RECORD_NAME, read_config, read_record, read_record_file, was_edited
from ..profiles.profile import Profile
from ..serving.handler_features.few_shot import POOL_NAME
from . import pull_request
from .checking import CHECKS_NAME
from .destination import GENERATION_CONFIG, WEIGHTS, model_files, why_another_model
from .features import FEATURES_FOLDER
from .for_server import FILES

Digests = dict[str, str]  # by the file's name
# Left over from an earlier export, these would be at odds with new defaults.
ABOUT_THE_DEFAULTS = {CHECKS_NAME, POOL_NAME, pull_request.NAME, *FILES}
OVERWRITE = "Export to another folder, or pass overwrite=True (--overwrite)."


class Changes(NamedTuple):
    owned: Digests  # after the export
    kept: set[str]  # those of them that an earlier export wrote
    to_remove: set[str]
    replaced_model: str | None  # that the earlier export served, if it was another one


class Destination:
    """A folder as an export of this run finds it. Making one refuses a folder that would serve another model."""

    def __init__(self, folder: Path, run: Run, for_server: bool, overwrite: bool) -> None:
        self.folder = folder
        self.run = run
        self.for_server = for_server
        self.overwrite = overwrite
        self.earlier = self._earlier_config()
        self.record = read_record(folder) if self.earlier else read_record_file(folder)
        self.leftovers = abandoned_stagings(folder)
        self.owned = self._owned_files()
        self.saves_model = run.identity.name is None
        self.drops_model = False  # that an earlier export saved here
        if not self.saves_model and not for_server:
            self._check_model()

    @property
    def keeps_model(self) -> bool:
        return holds_model(self.folder) and not (self.saves_model or self.drops_model)

    def _earlier_config(self) -> dict[str, Any]:
        try:
            return read_config(self.folder / CONFIG_NAME)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except ValueError as error:
            if self.overwrite:
                return {}
            raise FileExistsError(
                f"{error} It was left untouched; pass overwrite=True (--overwrite) to replace it."
            ) from None

    def keep_edited_config(self, staged: Path) -> str | None:
        """If the user wrote or edited the config that is being replaced, stage a copy, and give its name.

        The copy is theirs, so this comes after `plan_changes`.
        """
        file = self.folder / CONFIG_NAME
        if self.overwrite or not self.earlier or not was_edited(self.earlier, self.record):
            return None
        if any(read_record_file(staged).get("config_digest") == fingerprint(self.earlier) for staged in self.leftovers):
            return None
        names = (f"handler_config.edited-{number}.json" for number in itertools.count(1))
        name = next(name for name in names if not (self.folder / name).exists())
        shutil.copyfile(file, staged / name)
        return name

    def keep_checks(self, staged: Path, config: dict[str, Any], model: dict[str, Any]) -> None:
        """Stage the earlier export's checks again, if this one serves the same."""
        if CHECKS_NAME not in self.owned or self.for_server or self.saves_model:
            return
        if not self.earlier:
            return
        has_same_profile = Profile.from_dict(self.earlier["profile"]) == Profile.from_dict(config["profile"])
        has_same_pool = not (staged / POOL_NAME).exists() or file_digest(staged / POOL_NAME) == self._digest(POOL_NAME)
        has_same_model = self.record.get("model") == model and self.earlier.get("original") == config.get("original")
        if has_same_profile and has_same_pool and has_same_model:
            shutil.copyfile(self.folder / CHECKS_NAME, staged / CHECKS_NAME)

    def _owned_files(self) -> Digests:
        """The files of the earlier export that are unchanged, and that are still only an export's."""
        listed = [*self.record.get("files", {}).items(), *self._files_of_killed_exports()]
        owned = {name: digest for name, digest in listed if self._digest(name) == digest}
        if "original" in self.earlier and self.earlier["original"]["folder"] is None:
            owned.pop(ORIGINAL_NAME, None)  # it was the user's handler.py in this folder
        if Path(self.run.identity.name or "").resolve() == self.folder.resolve():
            for name in model_files(owned) - {GENERATION_CONFIG}:  # the user has since loaded them as a model
                del owned[name]
        if self.for_server and "target" not in self.earlier and holds_model(self.folder):
            owned.pop(GENERATION_CONFIG, None)  # a server's file of that name lacks what the model needs
        return owned

    def _files_of_killed_exports(self) -> list[tuple[str, str]]:
        """The files that killed exports had moved in. An export moves its record last, so that still lists them."""
        listed = []
        for staged in self.leftovers:
            with contextlib.suppress(OSError, ValueError):  # it was killed before it moved any
                files = read_record(staged).get("files", {})
                listed += [(name, digest) for name, digest in files.items() if not (staged / name).exists()]
        return listed

    def remove_leftovers(self) -> None:
        """Delete what killed exports left, which may hold the user's examples, and the bytecode of removed features."""
        for staged in self.leftovers:
            shutil.rmtree(staged.parent, ignore_errors=True)
        shutil.rmtree(self.folder / FEATURES_FOLDER / "__pycache__", ignore_errors=True)
        with contextlib.suppress(OSError):  # it is in use, or there is none
            (self.folder / FEATURES_FOLDER).rmdir()

    def _digest(self, name: str) -> str | None:
        file = self.folder / name
        return file_digest(file) if file.is_file() else None

    def _model_files_present(self) -> set[str]:
        return model_files(file.name for file in self.folder.glob("*"))

    def _check_model(self) -> None:
        source = self.folder
        if not holds_model(source) and not self.run.description.original:
            source = Path(str(self.run.identity.name))  # a local model may have changed since the sweep
        cause = why_another_model(self.run, source)
        if cause is None:
            return
        problem = (
            f"the handler would serve the model in {source}, which is not the one that was measured ({cause}). "
            "Nothing was written."
        )
        if source != self.folder:
            raise ValueError(f"{problem} Sweep it again.")
        if not self._model_files_present() <= self.owned.keys():
            raise FileExistsError(f"{problem} Export to another folder, or load that model and sweep it.")
        if not self.overwrite:
            raise FileExistsError(f"{problem} An earlier export saved that model, and it would be deleted. {OVERWRITE}")
        self.drops_model = True

    def plan_changes(self, staged: Path) -> Changes:
        """Plan which files to replace and remove. Of the user's files, only a handler that is being wrapped may go."""
        replaceable = {"handler.py": self.run.description.handler_digest}
        new = {name: file_digest(staged / name) for name in files_in(staged)}
        users = {name: self._digest(name) for name in new if name not in self.owned and (self.folder / name).is_file()}
        in_the_way = sorted(name for name, digest in users.items() if digest not in (new[name], replaceable.get(name)))
        if (self.folder / RECORD_NAME).is_file() and not read_record_file(self.folder):
            in_the_way.append(RECORD_NAME)
        if in_the_way and not self.overwrite:
            raise FileExistsError(
                f"{self.folder} already holds {', '.join(in_the_way)}, which grugkit did not write or which changed "
                f"since. Nothing was written. {OVERWRITE}"
            )
        if self.saves_model:
            foreign = sorted(self._model_files_present() - new.keys() - self.owned.keys())
            if foreign:
                raise FileExistsError(
                    f"{self.folder} holds {', '.join(foreign)}, which would be loaded with the model that this export "
                    "saves. Nothing was written. Export to another folder."
                )

        to_remove = (self._outdated() & self.owned.keys()) - new.keys()
        kept = self.owned.keys() - to_remove - new.keys()
        # A file of the user's stays theirs, even if the export would have written the same bytes.
        owned = {name: digest for name, digest in new.items() if users.get(name) != digest or name == "handler.py"}
        owned |= {name: self.owned[name] for name in kept}
        return Changes(dict(sorted(owned.items())), kept, to_remove, self._replaced_model(new))

    def _outdated(self) -> set[str]:
        names = ABOUT_THE_DEFAULTS | {name for name in self.owned if name.startswith(f"{FEATURES_FOLDER}/")}
        if self.keeps_model:
            names -= model_files(names)
        elif self.saves_model or self.drops_model:
            names |= model_files(self.owned)
        elif "target" in self.earlier:  # it was written for vLLM
            names.add(GENERATION_CONFIG)
        if self.for_server:
            names |= {"handler.py", "requirements.txt"}
        return names

    def _replaced_model(self, new: Digests) -> str | None:
        if "architecture" not in self.record.get("model", {}):
            return None
        before = Identity(**self.record["model"])
        now = self.run.identity
        if before.name is None:
            weights = model_files(self.record["files"], WEIGHTS)
            is_same = self.keeps_model or all(new.get(name) == self.record["files"][name] for name in weights)
        else:
            is_same = (before.name, before.digest) == (now.name, now.digest)
        return None if is_same else before.label
