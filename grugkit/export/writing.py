"""Writing a folder that serves a setting."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..backends.protocol import Backend
from ..common.fingerprints import file_digest
from ..common.messages import say, warn
from ..evidence import comparing
from ..evidence.run import BASELINE, Run
from ..serving.checkpoint import holds_model
from ..serving.parameters import LIBRARY, OFF, Setting
from ..serving.profile import CONFIG_NAME, FORMAT_VERSION, read_config
from ..space import describe
from . import folders
from .checking import CHECKS_NAME
from .live import defaults_for, recorded_pairs

READ_BY_VLLM = {
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "max_new_tokens",
    "eos_token_id",
}


def export(
    run: Run,
    live: Callable[[str], Backend],
    folder: Path,
    setting: Setting | None,
    generation_config: bool,
    checks: int,
    overwrite: bool,
) -> Path:
    """Write `setting`, or else the one that the verdict supports. `live(purpose)` gives the model, if it is needed."""
    chosen, by_user = setting or run.settings[comparing.supported(run)], setting is not None
    if not run.deployment.knows(chosen):
        live("exporting a setting that the sweep did not try").check_settings([chosen], [])
    nameless = run.description["model"]["name"] is None  # nothing else holds these weights
    backend = live("saving checks, or a model that was in memory,") if checks or nameless else None
    folder = folder.expanduser()
    defaults = defaults_for(run, chosen)
    config = {
        "format_version": FORMAT_VERSION,
        "profile": {**run.description["profile"], "defaults": defaults},
        "model": run.description["model"],
        "evidence": _evidence(run, chosen, by_user),
    }
    written = _written_before(folder, overwrite)
    with folders.staging(folder) as staged:
        sections, replaceable = run.deployment.stage(chosen, staged, folder)
        if backend and nameless:
            backend.save(staged)
        if generation_config:
            _write_json(staged / "generation_config.json", _generation_config(run, chosen))
        if backend and checks:
            _write_json(staged / CHECKS_NAME, recorded_pairs(run, backend, defaults, checks))
        digests = {name: file_digest(staged / name) for name in folders.files_in(staged)}
        present = {name: file_digest(folder / name) for name in {*digests, *written} if (folder / name).is_file()}
        ours = {
            name
            for name, digest in present.items()
            if digest in (written.get(name), digests.get(name), replaceable.get(name))
        }
        if not overwrite and (theirs := sorted(digests.keys() & present.keys() - ours)):
            raise FileExistsError(
                f"{folder} already holds {', '.join(theirs)}, which grugkit did not write or which changed since. "
                "Nothing was written. Export to another folder, or pass overwrite=True (--overwrite)."
            )
        stale = {CHECKS_NAME} & ours - digests.keys()  # they would fail against the new defaults
        kept = {name: present[name] for name in ours - stale}
        if "generation_config.json" in kept.keys() - digests.keys() and run.description["model"]["name"]:
            warn(
                f"{folder} keeps the generation_config.json of an earlier export; pass generation_config=True to "
                "update it"
            )
        _write_json(staged / CONFIG_NAME, {**config, **sections, "files": dict(sorted((kept | digests).items()))})
        folders.move_in(staged, folder, last=CONFIG_NAME, remove=stale)
    _tell(run, folder, chosen, config["evidence"]["exported"], by_user)
    return folder


def _write_json(path: Path, data: Any) -> None:
    path.write_text(json.dumps(data, indent=2, ensure_ascii=False, allow_nan=False) + "\n", encoding="utf-8")


def _written_before(folder: Path, overwrite: bool) -> dict[str, str]:
    """The digests of the files that an earlier export put here."""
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


def _evidence(run: Run, chosen: Setting, by_user: bool) -> dict[str, Any]:
    number = run.number_of(chosen)
    judged = number if by_user and number in run.tried_before and number != BASELINE else run.best
    names = [scale.name for scale in run.scales]
    scores = run.table.set_index("setting")[names]
    return {
        "exported": "baseline" if number == BASELINE else "winner" if number == run.best else "other",
        "chosen_by": "user override" if by_user else "verdict",
        "setting": chosen,
        "baseline": run.settings[BASELINE],
        "metric": run.scales[0]._asdict(),
        "tuning_scores": {
            name: scores.loc[n].to_dict()
            for name, n in (("baseline", BASELINE), ("winner", run.best), ("exported", number))
            if n in scores.index
        },
        "verdict": {"on": run.settings[judged], **comparing.verdict_on(run, judged).to_dict()},
        "data": {"fingerprint": run.data_fingerprint, "examples": len(run.examples)},
        "sweep": {"settings": len(run.table), **run.options},
        "versions": run.versions,
    }


def _generation_config(run: Run, chosen: Setting) -> dict[str, Any]:
    """Active parameters only, but for the temperature of 0 by which vLLM knows greedy decoding."""
    values = {**run.description["token_ids"], **chosen, **({} if chosen["do_sample"] else {"temperature": 0.0})}
    if stop := run.description["profile"]["stop"]:
        say(f"generation_config.json cannot carry the profile's stop strings, {stop}; send them with each request.")
    active = {name: value for name, value in chosen.items() if value is not None and value != OFF.get(name)}
    if unread := [name for name in active if name not in READ_BY_VLLM]:
        warn(
            f"vLLM will not apply {', '.join(unread)} from generation_config.json, so it will write other text than "
            "was measured. transformers and the exported handler do apply them."
        )
    return {
        name: value
        for name, value in values.items()
        if value is not None and (name in LIBRARY or value != OFF.get(name))
    }


def _tell(run: Run, folder: Path, chosen: Setting, which: str, by_user: bool) -> None:
    outcome = comparing.verdict_on(run, run.best).outcome
    why = "as you chose" if by_user else f"as the verdict is {outcome!r}"
    say(f"Exported the {'setting' if which == 'other' else which} ({describe(chosen, run.shown)}) to {folder}, {why}.")
    if outcome == "unclear" and not by_user:
        say("To export the winner anyway, pass setting=results.best (--export best).")
    identity = run.description["model"]
    if identity["name"] is None or Path(identity["name"]) == folder.resolve():
        return
    if holds_model(folder):
        say(f"{folder} holds a model, which the handler will serve; make sure that it is {run.model_label}.")
    elif not identity["revision"]:
        say(f"It reads from the local folder {run.model_label}; to serve it elsewhere, put these files in that folder.")
