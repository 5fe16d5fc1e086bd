"""The export of a model under a profile: the core of the handler with its parts, and the facts that they read."""

import contextlib
import inspect
from pathlib import Path
from typing import Any

from ..backends.prompts import given_for
from ..evidence.run import Run
from ..profiles.profile import Profile
from ..serving import ALL_PARTS, FullHandler, core
from ..serving.core import Setting
from ..serving.facts import model_facts, request_facts
from ..serving.parameters import USUAL, WITH_A_PART
from .destination import has_lfs_pointers
from .joining import docstring_of, joined, with_their_imports
from .requirements import requirements

MOST_OPENINGS_TRIED = 50


def stage(
    run: Run, setting: Setting, profile: Profile, staged: Path, served: Path | None, full: bool
) -> dict[str, Any]:
    """Write the files, and return further sections for the config. `served` is a folder whose model it will load."""
    facts = _model_facts(run, profile, served)
    needs = _needs(run, profile, facts, served)
    files = _files([part for part in ALL_PARTS if full or part.serves & needs])
    (staged / "handler.py").write_text(joined(files, docstring_of(files[0])), encoding="utf-8")
    (staged / "requirements.txt").write_text("\n".join(requirements(run, setting, profile)) + "\n")
    if facts is None:
        return {}
    parts = [part for part in ALL_PARTS if Path(inspect.getfile(part)) in files]  # with those that they import
    return {"facts": facts | request_facts(profile.to_dict(), parts)}


def _files(parts: list[Any]) -> list[Path]:
    """The parts come in their own order, which is that of their steps."""
    needed = with_their_imports(Path(inspect.getfile(each)) for each in (core, *parts))
    in_order = [Path(inspect.getfile(each)) for each in (core, *ALL_PARTS)]
    return with_their_imports(file for file in in_order if file in needed)


def _model_facts(run: Run, profile: Profile, served: Path | None) -> dict[str, Any] | None:
    """None if the run recorded none and the model's files are out of reach. The handler then works them out itself."""
    if run.description.facts and not served:
        return run.description.facts
    try:
        checkpoint = run.identity.checkpoint(profile, str(served) if served else None)
    except OSError:
        return None
    facts = model_facts(checkpoint.skeleton(), checkpoint.tokenizer, checkpoint.profile)
    loading = checkpoint.loading()
    if served and has_lfs_pointers(served):
        loading["digest"] = None if checkpoint.adapter else run.identity.digest
    return facts | {"keywords": run.description.token_ids, "loading": loading}


def _needs(run: Run, profile: Profile, facts: dict[str, Any] | None, served: Path | None) -> set[str]:
    """The fields, the parameters and the traits of the model that call for a part, as its `serves` names them."""
    parameters = {*profile.defaults, *profile.locked, *profile.clamps, *profile.aliases.values(), *profile.top_level}
    parameters -= {*profile.aliases, "messages", "seed", "return_full_text"}
    traits = {
        "a rare parameter": parameters - USUAL.keys() - WITH_A_PART.keys(),
        "select=vote_number": profile.defaults.get("select") == "vote_number",
        "a chat template": not facts or facts["chats"],
        "tools in its template": not facts or facts["takes_tools"] or run.has_tools,
        "16 bits or fewer": run.identity.rounds_in_batches,
        "quantised weights": run.identity.quantize or run.description.quantiser,
        "an adapter": run.identity.adapter,
        "weights that lie elsewhere": profile.weights,
        "a config without facts": not facts,
        "a long opening": not facts or _has_a_long_opening(run, profile, facts, served),
        "lists of inputs": not facts or (facts.get("shortcuts_up_to") and profile.limits.get("batch") != 1),
    }
    return {*profile.to_dict(), *parameters, *(trait for trait, applies in traits.items() if applies)}


def _has_a_long_opening(run: Run, profile: Profile, facts: dict[str, Any], served: Path | None) -> bool:
    """Whether the part would find one in the first example, or in one that may bring tools or a system turn."""
    if not facts.get("shortcuts_up_to") or not facts["is_decoder"]:
        return False
    try:
        tokenizer = run.identity.checkpoint(profile, str(served) if served else None).tokenizer
    except OSError:  # the part then decides by itself
        return True
    fields = profile.for_handler()
    handler = FullHandler(None, tokenizer, fields, facts | request_facts(fields, ALL_PARTS))
    first, *others = (example.columns for example in run.examples)
    with_turns = [example for example in others if example.get("tools") or isinstance(example["input"], list)]
    for example in [first, *with_turns[:MOST_OPENINGS_TRIED]]:
        with contextlib.suppress(ValueError):  # the template was not swept, and needs other fields
            input = handler.read_input(given_for(example, fields, facts["chats"]))
            if handler.opening(input):
                return True
    return False
