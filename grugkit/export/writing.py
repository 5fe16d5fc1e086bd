"""Writing a folder that serves a setting."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..backends.backend import Backend
from ..backends.checkpoint import holds_model
from ..backends.description import HANDLER, Original
from ..backends.prompts import prompted
from ..backends.remote.servers import SERVERS, check_target
from ..common import files
from ..common.fingerprints import fingerprint
from ..common.messages import check_choice, count, say, warn
from ..evidence import run_verdict
from ..evidence.gains import TuningGains
from ..evidence.merged_run import MergedRun
from ..evidence.rows import BASELINE
from ..evidence.run import Run
from ..evidence.verdict import Verdict
from ..examples.splits import TUNING
from ..formats import CONFIG_NAME, CONFIG_VERSION, RECORD_NAME
from ..profiles.parameters import AROUND_GENERATE, LIBRARY, OFF
from ..profiles.profile import Profile
from ..serving.handler import Setting
from ..serving.handler_features.client_formats import example_request
from ..serving.handler_features.few_shot import POOL_NAME
from ..serving.handler_features.speedups import LOOKUP
from ..space import decoding_of, key
from . import for_own_handler, for_profile, for_server, pull_request
from .checking import CHECKS_NAME
from .destination import GENERATION_CONFIG
from .live import defaults_for, recorded_pairs
from .ownership import Destination

ALWAYS_STATED = ("do_sample", "num_beams", "max_new_tokens")
READ_BY_VLLM = {"do_sample", "eos_token_id", *(name for name, its in SERVERS["vllm"].names.items() if its.default)}


class Decision(NamedTuple):
    """Why a setting is exported. Where runs were compared, `run` is all of them as one."""

    run: Run
    setting: Setting
    by_user: bool

    @classmethod
    def of(cls, run: Run, setting: Setting | None) -> "Decision":
        return cls(run, setting or run.settings[run_verdict.supported(run)], setting is not None)

    @property
    def judged(self) -> int:
        """The setting whose verdict the export quotes."""
        number = self.run.number_of(self.setting)
        if self.by_user and number is not None and number in self.run.tries.earlier and number != BASELINE:
            return number
        return self.run.best


class ExportOptions(NamedTuple):
    """The options of `Results.export`."""

    handler: str
    generation_config: bool
    checks: int
    overwrite: bool
    target: str | None
    with_examples: bool


def export(
    run: Run,
    get_backend: Callable[[str], Backend],
    folder: Path,
    setting: Setting,
    decision: Decision,
    options: ExportOptions,
) -> Path:
    """Write one of the run's settings. `get_backend(purpose)` gives the model, or says that the purpose needs it."""
    check_choice("handler", options.handler, ("plain", "full"))
    server = _server(run, options)
    if run.rows_picked(setting) and not options.with_examples:
        raise ValueError(_on_picked_rows(run, setting, decision))
    if run.with_shots(setting).get("calibrate") is True:
        raise ValueError("calibrate has not been fitted for this setting; call results.confirm(setting) first")
    folder = folder.expanduser()
    original = run.description.original
    if original and not server and not run.resolver.baseline and _changes_nothing(original, decision, folder):
        _tell_why_not(decision)
        return Path(original.source).parent
    if original and key(setting) not in original.requests:
        get_backend("exporting a setting that the sweep did not try").check_settings([setting], [], [])
    in_memory = run.identity.name is None  # nothing else holds these weights
    if options.checks or in_memory:
        backend = get_backend("saving checks, or a model that was in memory,")

    defaults = defaults_for(run, setting)
    profile = _served_profile(run, defaults)
    verdict = run_verdict.verdict_on(decision.run, decision.judged, private=False)
    config: dict[str, Any] = {"format_version": CONFIG_VERSION, "profile": profile.to_dict()}
    record: dict[str, Any] = {"evidence": _evidence(decision, verdict), "model": run.identity.to_dict()}
    destination = Destination(folder, run, bool(server), options.overwrite)
    with files.staging(folder) as staged:
        model_folder = folder if destination.keeps_model else None
        if in_memory:
            backend.save(staged)
            model_folder = staged
        served = None
        if server:
            config |= for_server.stage(run, run.with_shots(setting), server, staged, folder)
        elif original:
            config |= for_own_handler.stage(original, setting, staged, folder)
        else:
            served = for_profile.Served.of(run, profile, model_folder)
            config |= for_profile.stage(run, setting, profile, served, staged, options.handler == "full")
        if not server:
            text = pull_request.tuning_text(decision.run, decision.judged, verdict, record, profile, served)
            (staged / pull_request.NAME).write_text(text, encoding="utf-8")
        if profile.nearest_shots and not server:
            _write_pool(staged / POOL_NAME, profile)
        if options.generation_config:
            _write_json(staged / GENERATION_CONFIG, _generation_config(run, decoding_of(setting)))
        if options.checks:
            _write_json(staged / CHECKS_NAME, recorded_pairs(run, backend, defaults, options.checks))
        else:
            destination.keep_checks(staged, json.loads(json.dumps(config)), record["model"])
        changes = destination.plan_changes(staged)
        if GENERATION_CONFIG in changes.kept and server:
            say(f"{folder} keeps the {GENERATION_CONFIG} of an earlier export, which this server does not read.")
        elif GENERATION_CONFIG in changes.kept and "config.json" not in destination.record["files"]:
            warn(
                f"{folder} keeps the {GENERATION_CONFIG} of an earlier export; pass generation_config=True to update it"
            )
        edited_copy = destination.keep_edited_config(staged)
        _write_json(staged / CONFIG_NAME, config)
        _write_json(staged / RECORD_NAME, record | {"files": changes.owned, "config_digest": fingerprint(config)})
        files.move_in(staged, folder, last=(CONFIG_NAME, RECORD_NAME), remove=changes.to_remove)
    destination.remove_leftovers()

    _tell_why(decision, verdict, record["evidence"]["exported"], folder)
    if changes.to_remove:
        say(f"It removed {', '.join(sorted(changes.to_remove))}, which went with the earlier export.")
    if options.checks:
        say(f"Its {CHECKS_NAME} holds {min(options.checks, len(run.examples_in(TUNING))):,} of your inputs.")
    if edited_copy:
        say(f"You had edited its {CONFIG_NAME}, so that is kept as {edited_copy}.")
    if changes.replaced_model:
        say(f"It replaced an export of another model, {changes.replaced_model}.")
    _tell_of_the_prompt(
        prompted(run.resolver.profile, defaults), decision.run.resolver.profile, options.generation_config
    )
    confirmed = {row["setting"] for result in run.server_results.values() for row in result.rows}
    if not server:
        _tell_of_the_weights(run, folder)
    elif not run.description.server and run.number_of(setting) not in confirmed:
        say("A server may write other text than was measured here; check with results.confirm(setting, on=...).")
    return folder


def _server(run: Run, options: ExportOptions) -> str | None:
    """The kind of server that the export is for, or None if it gets a handler.py."""
    if options.target:
        check_target(run.description, options.target)
    target = options.target or run.options.target
    server = run.description.server if target == HANDLER else target
    if server and (options.checks or options.generation_config):
        raise ValueError("checks and generation_config go with a handler.py, and this export is for a server")
    return server


def _changes_nothing(original: Original, decision: Decision, folder: Path) -> bool:
    """Whether the verdict keeps what the user's own handler serves, and the folder holds no export of anything else."""
    if decision.by_user or decision.run.number_of(decision.setting) != BASELINE:
        return False
    return folder.resolve() == Path(original.source).parent or not (folder / CONFIG_NAME).exists()


def _tell_why_not(decision: Decision) -> None:
    run = decision.run
    outcome = run_verdict.verdict_on(run, run.best).outcome
    say(f"Nothing was exported: your handler serves the baseline already, and the verdict is {outcome!r}.")
    if outcome == "unclear":
        _tell_how_to_export_the_winner(run)


def _tell_how_to_export_the_winner(run: Run) -> None:
    flag = "" if isinstance(run, MergedRun) else " (--export best)"
    say(f"To export the winner anyway, pass setting={run.variable_name}.best{flag}.")


def _on_picked_rows(run: Run, setting: Setting, decision: Decision) -> str:
    text = (
        f"this setting needs {run.rows_picked(setting):,} of your examples, which whoever reads the export can see, "
        "and which the model may repeat. Nothing was written. Pass with_examples=True (--with-examples) to allow that."
    )
    run = decision.run
    is_compared = isinstance(run, MergedRun)  # such a run does not know whose rows a pool holds
    numbers = []
    for number in run.table["setting"]:
        other = run.settings[number]
        if not (run.rows_picked(other) or (is_compared and other.get("nearest_shots"))):
            numbers.append(number)
    if not numbers:
        return text
    gain = TuningGains(run, run.metrics[0])  # the table ranks those that a race dropped below the baseline
    meets = run.table.set_index("setting").get("meets", {})
    best = max(numbers, key=lambda number: (meets.get(number, True), round(gain(number, over=BASELINE), 12)))
    text += f" The best setting that needs none is setting={best} ({run.label(best)})"
    if best == BASELINE:
        return f"{text}."
    return f"{text}, which gained {gain(best, over=BASELINE):+.3f} on tuning examples. Test it with confirm({best})."


def _served_profile(run: Run, defaults: Setting) -> Profile:
    """The exported profile. It leaves out transformers' defaults, unless the model's own config would replace them."""
    kept = {}
    for name, value in decoding_of(defaults).items():
        if name in ALWAYS_STATED or name in run.resolver.configured or value != LIBRARY.get(name, OFF.get(name)):
            kept[name] = value
    profile = prompted(run.resolver.profile, defaults).replace(defaults=kept, choices=()).with_usual_reply()
    # Gemma 2's soft cap applies only in eager attention, which is the default in some versions of transformers.
    if run.identity.architecture == "gemma2" and run.description.attention == "eager":
        return profile.replace(attention="eager")
    return profile


def _write_json(path: Path, data: Any) -> None:
    """Write indented JSON, with each list of plain values on one line. JSON escapes any line break in a text."""
    text = json.dumps(data, indent=2, ensure_ascii=False, allow_nan=False)
    text = re.sub(r"\[\n(?: *[^\s\[{].*\n)+? *\]", lambda items: re.sub(r"\n *", " ", items[0]), text)
    path.write_text(text + "\n", encoding="utf-8")


def _write_pool(path: Path, profile: Profile) -> None:
    """Write the pool with a row on each line, and only the fields that the template shows."""
    kept = (*profile.fields, "reference", "group")
    rows = [json.dumps({name: row[name] for name in kept if name in row}, ensure_ascii=False) for row in profile.pool]
    path.write_text("[\n" + ",\n".join(rows) + "\n]\n", encoding="utf-8")


def _evidence(decision: Decision, verdict: Verdict) -> dict[str, Any]:
    run = decision.run
    number = run.number_of(decision.setting)
    if number == BASELINE:
        exported = "baseline"
    elif number == run.best:
        exported = "winner"
    else:
        exported = "other"
    scores = run.table.set_index("setting")[[metric.name for metric in run.metrics]]
    roles = {"baseline": BASELINE, "winner": run.best, "exported": number}
    return {
        "exported": exported,
        "chosen_by": "user override" if decision.by_user else "verdict",
        "setting": _without_examples(run, decision.setting),
        "baseline": _without_examples(run, run.settings[BASELINE]),
        "metric": run.metrics[0].to_dict(),
        **_signatures(run),
        "tuning_scores": {role: scores.loc[index].to_dict() for role, index in roles.items() if index in scores.index},
        "verdict": {"on": _without_examples(run, run.settings[decision.judged]), **verdict.to_dict()},
        "data": {"fingerprint": run.data_fingerprint, "examples": len(run.examples)},
        "sweep": {"settings": len(run.table), **vars(run.options)},
        "versions": run.versions,
    }


def _signatures(run: Run) -> dict[str, Any]:
    signatures = {metric.name: metric.signature for metric in run.metrics if metric.signature}
    if not signatures:
        return {}
    return {"signatures": signatures}


def _without_examples(run: Run, setting: Setting) -> Setting:
    """The setting for the evidence, without the user's data or what was made from it."""
    setting = dict(setting)
    if isinstance(setting.get("shots"), list):
        setting["shots"] = len(setting["shots"])
    if setting.get("calibrate"):
        setting["calibrate"] = True
    if run.examples_quoted_by(setting.get("template")):
        setting["template"] = run.labels.short("template", setting["template"])
    return setting


def _generation_config(run: Run, setting: Setting) -> dict[str, Any]:
    """The active parameters, and for greedy decoding the temperature of 0 by which vLLM knows it."""
    values = {**run.description.token_ids, **setting}
    if not setting["do_sample"]:
        values["temperature"] = 0.0
    stop = list(run.description.profile.stop)
    if stop:
        say(f"generation_config.json cannot carry the profile's stop strings, {stop}; send them with each request.")
    active = [name for name, value in setting.items() if value not in (None, OFF.get(name))]
    unread = [name for name in active if name not in READ_BY_VLLM and name != LOOKUP]
    if unread:
        warn(
            f"vLLM will not apply {', '.join(unread)} from generation_config.json, so it will write other text than "
            "was measured. The exported handler does apply them."
        )
    return {
        name: value
        for name, value in values.items()
        if value is not None and (name in LIBRARY or value != OFF.get(name)) and name not in (*AROUND_GENERATE, LOOKUP)
    }


def _tell_why(decision: Decision, verdict: Verdict, exported: str, folder: Path) -> None:
    run = decision.run
    if decision.by_user:
        why = "as you chose"
    elif verdict.required:
        why = "as the baseline breaks a requirement"
    else:
        why = f"as the verdict is {verdict.outcome!r}"
    if verdict.above_floor is False:
        why += f". The model scores no more than {verdict.floor_name}"
    what = "setting" if exported == "other" else exported
    say(f"Exported the {what} ({run.labels(decision.setting)}) to {folder}, {why}.")
    if run.description.stand_in:
        say("It serves the stand-in, so do not deploy it.")
    elif verdict.outcome == "unclear" and not (decision.by_user or verdict.required):
        _tell_how_to_export_the_winner(run)


def _tell_of_the_prompt(profile: Profile, before: Profile, generation_config: bool) -> None:
    if profile.shots:
        say(
            f"The export holds {count(len(profile.shots), 'few-shot example')} of yours, which whoever reads the "
            "folder can see, and which the model may repeat."
        )
    if profile.nearest_shots:
        say(f"Its {POOL_NAME} holds {count(len(profile.pool), 'example')} of yours, so keep the folder private.")
    if set(profile.fields) != set(before.fields):
        warn(f"The exported template needs other fields, so clients must now send {example_request(profile.to_dict())}")
    if generation_config and profile.to_dict() != before.to_dict():
        warn("generation_config.json cannot carry the tuned prompt; only the exported handler applies it.")


def _tell_of_the_weights(run: Run, folder: Path) -> None:
    identity = run.identity
    if identity.name is None or Path(identity.name) == folder.resolve():
        return
    if holds_model(folder):
        say(f"{folder} holds a model, which the handler will serve; make sure that it is {run.model_label}.")
    elif not identity.revision:
        say(f"It reads from the local folder {run.model_label}; to serve it elsewhere, put these files in that folder.")
