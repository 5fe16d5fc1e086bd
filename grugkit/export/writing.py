"""Writing a folder that serves a setting."""

import json
from pathlib import Path
from typing import Any

from ..backends.local.joining import handler_source
from ..backends.local.loading import without_loading_noise
from ..backends.own_handler import deployment as wrapping
from ..backends.own_handler.endpoint import CHECKS_NAME, PINNED_TRANSFORMERS, runs_on_pinned
from ..backends.protocol import Model
from ..common.messages import say, warn
from ..evidence import comparing
from ..evidence.run import BASELINE, Run
from ..serving.checkpoint import holds_model
from ..serving.parameters import LIBRARY, OFF, Setting
from ..serving.profile import CONFIG_NAME, FORMAT_VERSION, read_config
from ..space import Plan, describe
from . import folders
from . import live as serving


def export(
    run: Run,
    folder: Path,
    chosen: Setting,
    by_user: bool,
    model: Model | None,
    generation_config: bool,
    checks: int,
    overwrite: bool,
) -> Path:
    folder = folder.expanduser()
    defaults = serving.defaults_for(run, chosen)
    config = {
        "format_version": FORMAT_VERSION,
        "profile": {**run.description["profile"], "defaults": defaults},
        "model": run.description["model"],
        "evidence": _evidence(run, chosen, by_user),
    }
    written = _written_before(folder, overwrite)
    replaceable: dict[str, str] = {}  # the user's own handler.py, which lives on under another name
    with folders.staging(folder) as staged:
        if "original" in run.description:
            config["original"], replaceable = wrapping.stage(run.description["original"], chosen, staged, folder)
        else:
            _stage_handler(run, model, staged)
        if generation_config:
            _write_json(staged / "generation_config.json", _generation_config(run, chosen))
        if checks and model:
            _write_json(staged / CHECKS_NAME, serving.recorded_pairs(run, model, defaults, checks))
        digests = {name: folders.file_digest(staged / name) for name in folders.files_in(staged)}
        present = {
            name: folders.file_digest(folder / name) for name in {*digests, *written} if (folder / name).is_file()
        }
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
        _write_json(staged / CONFIG_NAME, {**config, "files": dict(sorted((kept | digests).items()))})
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


def _stage_handler(run: Run, model: Any, staged: Path) -> None:
    identity = run.description["model"]
    (staged / "handler.py").write_text(handler_source(), encoding="utf-8")
    needs = [f"transformers>={PINNED_TRANSFORMERS}", "accelerate", *["peft"] * identity["adapter"]]
    if not runs_on_pinned(identity["architecture"]) and not identity["trust_remote_code"]:
        needs[0] = f"transformers>={run.versions['transformers']}"
        warn(
            f"The endpoint's transformers {PINNED_TRANSFORMERS} does not know {identity['architecture']} models, so "
            f"requirements.txt asks for {needs[0]}. Inference toolkit 0.5.6 does not start under transformers 5: "
            "deploy on an image that does, and run `grugkit check` there."
        )
    (staged / "requirements.txt").write_text("\n".join(needs) + "\n")
    if identity["name"] is None and model:  # nothing else holds these weights
        with without_loading_noise():
            model.model.save_pretrained(staged)
        model.tokenizer.save_pretrained(staged)


def _evidence(run: Run, chosen: Setting, by_user: bool) -> dict[str, Any]:
    number = Plan(run.settings).find(chosen)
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
        "data": {"fingerprint": run.data_fingerprint, "examples": len(run.cases)},
        "sweep": {"settings": len(run.table), **run.options},
        "versions": run.versions,
    }


def _generation_config(run: Run, chosen: Setting) -> dict[str, Any]:
    """Active parameters only, but for the temperature of 0 by which vLLM knows greedy decoding."""
    values = {**run.description["token_ids"], **chosen, **({} if chosen["do_sample"] else {"temperature": 0.0})}
    if stop := run.description["profile"]["stop"]:
        say(f"generation_config.json cannot carry the profile's stop strings, {stop}; send them with each request.")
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
