"""Writing a folder that serves a setting."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..backends.prompts import prompted
from ..backends.protocol import Backend
from ..backends.remote.deployment import FILES, TEMPLATE, ServerDeployment
from ..backends.remote.servers import SERVERS
from ..common.fingerprints import file_digest
from ..common.messages import count, say, warn
from ..evidence import comparing
from ..evidence.run import BASELINE, Run
from ..serving.checkpoint import holds_model
from ..serving.parameters import LIBRARY, OFF, Setting
from ..serving.profile import CONFIG_NAME, FORMAT_VERSION, Profile, read_config
from ..serving.requests import valid_request
from ..space import decoding_of, prompt_of
from . import folders
from .checking import CHECKS_NAME
from .live import defaults_for, recorded_pairs

READ_BY_VLLM = {"do_sample", "eos_token_id", *(name for name, its in SERVERS["vllm"].names.items() if its.default)}


class Decision(NamedTuple):
    """Why a setting is exported. Where runs were compared, `run` is all of them as one."""

    run: Run
    setting: Setting
    by_user: bool

    @classmethod
    def of(cls, run: Run, setting: Setting | None) -> "Decision":
        return cls(run, setting or run.settings[comparing.supported(run)], setting is not None)


def export(
    run: Run,
    live: Callable[[str], Backend],
    folder: Path,
    chosen: Setting,
    decision: Decision,
    generation_config: bool,
    checks: int,
    overwrite: bool,
    target: str | None,
) -> Path:
    """Write one of the run's settings. `live(purpose)` gives the model, if it is needed."""
    deployment = run.deployment(target)
    for_server = isinstance(deployment, ServerDeployment)
    if for_server and (checks or generation_config):
        raise ValueError("checks and generation_config go with a handler.py, and this export is for a server")
    if not deployment.knows(chosen):
        live("exporting a setting that the sweep did not try").check_settings([chosen], [])
    nameless = run.description["model"]["name"] is None  # nothing else holds these weights
    backend = live("saving checks, or a model that was in memory,") if checks or nameless else None
    folder = folder.expanduser()
    defaults = defaults_for(run, chosen)
    profile = prompted(run.resolver.profile, defaults) if prompt_of(defaults) else run.resolver.profile
    config = {
        "format_version": FORMAT_VERSION,
        "profile": {**profile.to_dict(), "defaults": decoding_of(defaults)},
        "model": run.description["model"],
        "evidence": _evidence(*decision),
    }
    written = _written_before(folder, overwrite)
    with folders.staging(folder) as staged:
        if backend and nameless:
            backend.save(staged)
        sections, replaceable = deployment.stage(run.filled(chosen), staged, folder)
        if generation_config:
            _write_json(staged / "generation_config.json", _generation_config(run, decoding_of(chosen)))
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
        stale = {CHECKS_NAME, *FILES} & ours - digests.keys()  # they would be at odds with the new defaults
        if holds_model(folder) and not nameless:
            stale.discard(TEMPLATE)
        users = present.keys() - written.keys() - {"handler.py"}
        digests = {name: digest for name, digest in digests.items() if name not in users or digest != present[name]}
        kept = {name: present[name] for name in ours - stale - users}
        if "generation_config.json" in kept.keys() - digests.keys() and run.description["model"]["name"]:
            warn(
                f"{folder} keeps the generation_config.json of an earlier export; pass generation_config=True to "
                "update it"
            )
        _write_json(staged / CONFIG_NAME, {**config, **sections, "files": dict(sorted((kept | digests).items()))})
        folders.move_in(staged, folder, last=CONFIG_NAME, remove=stale)
    _tell_why(decision, config["evidence"]["exported"], folder)
    _tell_of_the_prompt(profile, run.resolver.profile, generation_config)
    confirmed = {row["setting"] for served in run.served.values() for row in served["rows"]}
    if not for_server:
        _tell_of_the_weights(run, folder)
    elif "server" not in run.description and run.number_of(chosen) not in confirmed:
        say("A server may write other text than was measured here; check with results.confirm(setting, on=...).")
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

    def public(setting: Setting) -> Setting:
        """Worked examples stand only in the profile, and only when they are served."""
        return {n: len(value) if n == "shots" and isinstance(value, list) else value for n, value in setting.items()}

    return {
        "exported": "baseline" if number == BASELINE else "winner" if number == run.best else "other",
        "chosen_by": "user override" if by_user else "verdict",
        "setting": public(chosen),
        "baseline": public(run.settings[BASELINE]),
        "metric": run.scales[0]._asdict(),
        "tuning_scores": {
            name: scores.loc[n].to_dict()
            for name, n in (("baseline", BASELINE), ("winner", run.best), ("exported", number))
            if n in scores.index
        },
        "verdict": {"on": public(run.settings[judged]), **comparing.verdict_on(run, judged).to_dict()},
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
            "was measured. The exported handler does apply them."
        )
    return {
        name: value
        for name, value in values.items()
        if value is not None and (name in LIBRARY or value != OFF.get(name))
    }


def _tell_why(decision: Decision, which: str, folder: Path) -> None:
    run, chosen, by_user = decision
    verdict = comparing.verdict_on(run, run.best)
    why = "as the baseline breaks a bound" if verdict.required else f"as the verdict is {verdict.outcome!r}"
    what = f"the {'setting' if which == 'other' else which} ({run.labels(chosen)})"
    say(f"Exported {what} to {folder}, {'as you chose' if by_user else why}.")
    if run.stand_in:
        say("It serves the stand-in, so do not deploy it.")
    elif verdict.outcome == "unclear" and not (by_user or verdict.required):
        flag = " (--export best)" * (run.handle == "results")
        say(f"To export the winner anyway, pass setting={run.handle}.best{flag}.")


def _tell_of_the_prompt(profile: Profile, before: Profile, generation_config: bool) -> None:
    if profile.shots:
        say(
            f"The export holds {count(len(profile.shots), 'worked example')} of yours, which whoever reads the "
            "folder can see, and which the model may repeat."
        )
    if set(profile.fields) != set(before.fields):
        warn(f"The exported template needs other fields, so clients must now send {valid_request(profile)}")
    if generation_config and profile.replace(defaults=before.defaults) != before:
        warn("generation_config.json cannot carry the tuned prompt; only the exported handler applies it.")


def _tell_of_the_weights(run: Run, folder: Path) -> None:
    identity = run.description["model"]
    if identity["name"] is None or Path(identity["name"]) == folder.resolve():
        return
    if holds_model(folder):
        say(f"{folder} holds a model, which the handler will serve; make sure that it is {run.model_label}.")
    elif not identity["revision"]:
        say(f"It reads from the local folder {run.model_label}; to serve it elsewhere, put these files in that folder.")
