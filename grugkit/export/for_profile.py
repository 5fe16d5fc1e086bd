"""The export of a model under a profile: the handler, the features that it needs, and what its config says of them."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

from ..backends.local.metadata import model_metadata, tokenizer_metadata
from ..evidence.run import Run
from ..profiles.profile import Profile
from ..serving import handler
from ..serving.handler import PROFILE_FIELDS, Config, Setting
from . import features
from .destination import has_lfs_pointers
from .features import FEATURES_FOLDER
from .requirements import requirements


class Served(NamedTuple):
    """What the exported handler will work with."""

    config: Config
    tokenizer: Any  # None if the model's files are out of reach

    @classmethod
    def of(cls, run: Run, profile: Profile, folder: Path | None) -> "Served":
        """Read the model's configs from `folder`, or without one by the model's name."""
        identity = run.identity
        fields = profile.to_dict()
        try:
            checkpoint = identity.checkpoint(profile, str(folder) if folder else None)
        except OSError as error:
            if not run.description.for_handler:
                raise ValueError(
                    f"exporting this run, which an earlier release stored, needs the configs and the tokenizer of its "
                    f"model: {error}. Nothing was written. Export it into the model's folder, or put that back."
                ) from None
            sections = dict(run.description.for_handler)
            tokenizer = None
        else:
            tokenizer = checkpoint.tokenizer
            sections = checkpoint.loading()
            sections["model"] |= model_metadata(checkpoint.skeleton(), tokenizer, fields)
            sections["tokenizer"] |= tokenizer_metadata(tokenizer, fields)
        model = {"name": identity.name, **sections["model"], "dtype": identity.dtype}
        if "digest" not in model or (folder and has_lfs_pointers(folder)):
            model["digest"] = None if "base" in model else identity.digest
        token_ids = run.description.token_ids.items()
        model["generation_config"] = {name: ids for name, ids in token_ids if ids is not None or name == "eos_token_id"}
        takes_tools = sections["tokenizer"]["takes_tools"] or run.has_tools
        pinned = {"revision": identity.revision}
        return cls(
            Config(fields, model | pinned, sections["tokenizer"] | pinned | {"takes_tools": takes_tools}), tokenizer
        )


def stage(run: Run, setting: Setting, profile: Profile, served: Served, staged: Path, full: bool) -> dict[str, Any]:
    """Write the files, and return further sections for the config."""
    names = features.ALL if full else features.needed(run, profile, *served)
    shutil.copyfile(handler.__file__, staged / "handler.py")
    for name in names:
        (staged / FEATURES_FOLDER).mkdir(exist_ok=True)
        shutil.copyfile(features.SOURCE / f"{name}.py", staged / FEATURES_FOLDER / f"{name}.py")
    (staged / "requirements.txt").write_text("\n".join(requirements(run, setting, profile)) + "\n")

    required = features.in_the_config(names, profile)
    fields, model, tokenizer, _ = served.config
    read = PROFILE_FIELDS.union(*required.values())
    model = model | {"derived_from": {name: value for name, value in fields.items() if name not in read}}
    if "rare_parameters" not in names:
        del model["vocab_size"]
    if "speedups" not in names:
        model.pop("speedups_up_to", None)
    if "speedups" not in names or model["is_encoder_decoder"]:
        model.pop("full_attention_up_to", None)
    tokenizer = tokenizer | {"takes_tools": tokenizer["takes_tools"] or full}
    return _stated({"features": required, "model": _stated(model), "tokenizer": _stated(tokenizer)})


def _stated(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not False and value not in (None, {}, [])}
