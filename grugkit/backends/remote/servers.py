"""How the servers differ from transformers and from each other. `connect` and `export` read nothing else."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...common.messages import check_choice
from ...profiles.parameters import OFF, as_ids
from ...profiles.profile import Profile
from ...serving.handler import Setting
from ...serving.handler_features.base_weights import TOKEN_VARIABLES
from ...serving.handler_features.best_of import without_candidates
from ...serving.handler_features.penalties import PENALTIES
from ...space import decoding_of
from ..description import HANDLER, Description
from ..reasoning import is_switched_off

LARGEST_PENALTY = 2  # of presence and frequency, in OpenAI's API
WHOLE_CONTEXT = 262_144  # tokens for llama.cpp's penalties to look back over; only its older builds take -1 for that


class Name(NamedTuple):
    """What a server calls one of our parameters."""

    field: str  # in a request
    default: str | None = None  # where its defaults are set, if this one can be
    note: str = ""  # how it reads it differently


class ServerSpec(NamedTuple):
    title: str
    names: Mapping[str, Name]
    defaults: Setting  # what it does when a request and its start-up say nothing
    chat_options: Callable[[Mapping[str, Any]], Setting]  # as fields of a request, or none if it has nothing like them
    fixed: Mapping[str, Any] = {}  # what else it must be told to behave as transformers does
    chat_options_flag: str | None = None  # that makes them its defaults
    token_variables: Sequence[str] = ()
    refuses: Callable[[Setting], str | None] = lambda _: None  # why it would not take these values


def _as_template_kwargs(options: Mapping[str, Any]) -> Setting:
    return {"chat_template_kwargs": dict(options)}


def _as_reasoning_effort(options: Mapping[str, Any]) -> Setting:
    if options.keys() == {"reasoning_effort"}:
        return dict(options)
    if len(options) == 1 and is_switched_off(options):
        return {"reasoning_effort": "none"}
    return {}


def _as_think(options: Mapping[str, Any]) -> Setting:
    """Chat options as Ollama's `think`, which takes a switch or an effort."""
    if len(options) == 1 and options.keys() <= {"enable_thinking", "thinking", "reasoning_effort"}:
        (value,) = options.values()
        return {"think": value != "none" and value}
    return {}


def beyond_openai(values: Setting) -> str | None:
    """Which value breaks a limit of OpenAI's API, if any. Other servers of its protocol may not have them."""
    if values["temperature"] > 2:
        return f"temperature={values['temperature']}, which is above 2"
    if len(values.get("stop_strings", ())) > 4:
        return f"{len(values['stop_strings'])} stop strings, the profile's included, which is more than 4"
    return None


def _beyond_vllm(values: Setting) -> str | None:
    if values["top_p"] == 0:
        return "top_p=0, which must be above 0"
    if values["min_new_tokens"] > values["max_new_tokens"]:
        return f"min_new_tokens={values['min_new_tokens']}, which is above max_new_tokens"
    return beyond_openai(values)


STOPS = Name("stop", note="leaves a stop string out of the text, where transformers keeps it")
WINDOW = "calls it repeat_penalty, and is told to look back over the whole text instead of its last 64 tokens"
COUNTS_PROMPT = "counts the prompt's tokens too, where OpenAI, vLLM and grugkit count only new ones"
VLLM_BUDGET = "takes the thinking_message only at start-up, before the closing tag in reasoning_end_str"
LLAMA_CPP_BUDGET = (
    "finds the tags in its chat template, and older builds take the thinking_message only at start-up, as "
    "--reasoning-budget-message"
)
SCHEMA = Name("response_format", note="has its own reading of a schema, and its own spacing")
STANDARD = {
    **{name: Name(name) for name in ("temperature", "top_p", "presence_penalty", "frequency_penalty")},
    "max_new_tokens": Name("max_tokens"),
    "stop_strings": STOPS,
    "json_schema": SCHEMA,
}
SERVERS = {
    "openai": ServerSpec(
        "an OpenAI-style server", STANDARD, {"top_k": 0}, _as_reasoning_effort, token_variables=["OPENAI_API_KEY"]
    ),
    "vllm": ServerSpec(
        "vLLM",
        {
            **STANDARD,
            **{name: Name(name, name) for name in ("temperature", "top_p", "top_k", "repetition_penalty", *PENALTIES)},
            "min_p": Name("min_p", "min_p", "applies it before top_k and top_p, where transformers does so after them"),
            "max_new_tokens": Name("max_tokens", "max_new_tokens"),
            "min_new_tokens": Name("min_tokens"),
            "thinking_budget": Name("thinking_token_budget", note=VLLM_BUDGET),
            "choices": Name("structured_outputs", note="takes them in this form from version 0.11 on"),
        },
        {"top_k": 0},
        _as_template_kwargs,
        chat_options_flag="--default-chat-template-kwargs",
        token_variables=["VLLM_API_KEY"],
        refuses=_beyond_vllm,
    ),
    "llama.cpp": ServerSpec(
        "llama.cpp",
        {
            "temperature": Name("temperature", "--temp"),
            **{name: Name(name, f"--{name.replace('_', '-')}") for name in ("top_p", "top_k", "min_p")},
            "repetition_penalty": Name("repeat_penalty", "--repeat-penalty", WINDOW),
            "presence_penalty": Name("presence_penalty", "--presence-penalty", COUNTS_PROMPT),
            "frequency_penalty": Name("frequency_penalty", "--frequency-penalty", COUNTS_PROMPT),
            "max_new_tokens": Name("max_tokens", "--n-predict"),
            "stop_strings": STOPS,
            "thinking_budget": Name("reasoning_budget_tokens", "--reasoning-budget", LLAMA_CPP_BUDGET),
            "json_schema": SCHEMA._replace(field="json_schema"),
            "choices": Name("grammar"),
        },
        {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
        _as_template_kwargs,
        {"repeat_last_n": WHOLE_CONTEXT, "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"]},
        chat_options_flag="--chat-template-kwargs",
        token_variables=["LLAMA_API_KEY"],
    ),
    "ollama": ServerSpec(
        "Ollama",
        {
            "temperature": Name("temperature", "temperature"),
            "top_k": Name("top_k", "top_k"),
            **{n: Name(n, n, "applies it before the temperature, not after") for n in ("top_p", "min_p")},
            "repetition_penalty": Name("repeat_penalty", "repeat_penalty", WINDOW),
            **{name: Name(name, name, COUNTS_PROMPT) for name in ("presence_penalty", "frequency_penalty")},
            "max_new_tokens": Name("num_predict", "num_predict"),
            "stop_strings": STOPS._replace(default="stop"),
            "json_schema": SCHEMA._replace(field="format"),
        },
        {"temperature": 0.8, "top_k": 40, "top_p": 0.9},
        _as_think,
        {"repeat_last_n": 32_768},  # -1 is documented as the whole context, but switches the penalties off in 0.24
    ),
}
KINDS = (HANDLER, "vllm", "llama.cpp", "openai")  # Ollama's /v1 is "openai"
TARGETS = (HANDLER, "vllm", "llama.cpp", "ollama")


def check_target(description: Description, target: str) -> None:
    check_choice("target", target, TARGETS)
    if target != HANDLER and description.hides_prompts:
        raise ValueError(
            f"this model's prompts come from its handler.py, which {target} does not run; describe them as a "
            "gk.Profile, and sweep with gk.load"
        )
    if target == HANDLER and description.server not in (None, HANDLER):
        raise ValueError("a run on a server knows no weights for a handler to load; sweep them with gk.load")


def token_variables(kind: str) -> list[str]:
    if kind == HANDLER:
        return ["GRUGKIT_TOKEN", *TOKEN_VARIABLES]
    return ["GRUGKIT_TOKEN", *SERVERS[kind].token_variables]


def in_effect(setting: Setting) -> Setting:
    values = decoding_of(setting).items()
    return {name: value for name, value in values if name != "do_sample" and value not in (None, OFF.get(name))}


def check(kind: str, settings: Sequence[Setting], profile: Profile) -> list[str]:
    """Refuse what the server has nothing like. Returns notes on what it reads differently. The baseline is first."""
    if kind == HANDLER:
        return []
    server = SERVERS[kind]
    if any(setting.get("calibrate") for setting in settings):
        raise ValueError(
            f"{server.title} cannot serve calibrate, which needs the model's likelihood of every choice; leave it out, "
            "or sweep with gk.load and export a handler"
        )
    notes = {}
    for index, setting in enumerate(settings):
        values = without_candidates(in_effect(setting))
        if "num_beams" in values:  # which is the cause of any other that goes with beams
            values = {"num_beams": values["num_beams"]}
        chat_options = setting.get("chat_options", profile.chat_options)
        if chat_options and not server.chat_options(chat_options):
            values["chat_options"] = chat_options
        remedy = "leave it out"
        if index == 0 and len(settings) > 1:
            remedy = "the baseline has it, so switch it off with baseline="
        for name, value in values.items():
            if name not in server.names or (name in PENALTIES and abs(value) > LARGEST_PENALTY):
                raise ValueError(
                    f"{server.title} cannot serve {name}={value!s:.80}; {remedy}. It takes {', '.join(server.names)}."
                )
            if server.names[name].note:
                notes[name] = f"{name}: {server.title} {server.names[name].note}."
        reason = server.refuses(translated(kind, setting, profile))
        if "choices" in values and "json_schema" in values:
            reason = "both choices and a json_schema"
        if "choices" in values and profile.think_tags and kind == "llama.cpp" and not is_switched_off(chat_options):
            reason = "choices after reasoning, since its grammar binds the whole reply"
        if reason:
            raise ValueError(f"{server.title} cannot serve {reason}; {remedy}.")
    unserved = _own_token_fields(profile)
    if unserved and kind != "vllm":
        notes["tokens"] = (
            f"{server.title} has nothing like the profile's {' or '.join(unserved)}, and goes by the model's files. "
            "Set that in the files that it serves."
        )
    if profile.quantize:
        notes["quantize"] = (
            f"quantize: {server.title} is not given bitsandbytes' weights, and its own quantisation gives other text. "
            "Confirm the winner on the server."
        )
    if profile.stop and profile.think_tags:
        notes["stop"] = (
            f"{server.title} would end a reply at a stop string inside its reasoning, so it is not given the "
            f"profile's {list(profile.stop)}. A sweep cuts each answer there, and your clients must do the same."
        )
    return list(notes.values())


def refuse_what_needs_a_handler(kind: str, settings: Sequence[Setting], profile: Profile) -> None:
    """Refuse nearest shots and candidates, which a sweep can do on a server's behalf and an export cannot."""
    title = SERVERS[kind].title if kind in SERVERS else "a handler behind a URL"
    for setting in settings:
        if setting.get("nearest_shots", profile.nearest_shots) and kind in SERVERS:
            raise ValueError(
                f"{title} does not look up examples, so it cannot serve nearest_shots; leave it out, or sweep with "
                "gk.load and export a handler"
            )
        if setting.get("candidates", 1) > 1:
            raise ValueError(
                f"{title} does not choose among candidates, so it cannot serve candidates={setting['candidates']}; "
                "leave it out, or sweep with gk.load and export a handler"
            )


def translated(kind: str, setting: Setting, profile: Profile) -> Setting:
    """A value for every parameter that the server has, since it would fill a gap from defaults of its own."""
    values = {name: setting.get(name, OFF.get(name)) for name in SERVERS[kind].names}
    values["temperature"] = setting["temperature"] if setting["do_sample"] else 0.0
    stop = () if profile.think_tags else profile.stop
    values["stop_strings"] = [*stop, *(values["stop_strings"] or ())] or None
    return {name: value for name, value in values.items() if value is not None}


def _own_token_fields(profile: Profile) -> list[str]:
    """The fields by which the profile departs from the model's own special tokens. A chat template writes its own."""
    names = []
    if not profile.add_special_tokens and not profile.chat:
        names.append("add_special_tokens")
    if profile.eos_token_id is not None:
        names.append("eos_token_id")
    return names


def token_fields(kind: str, profile: Profile, is_chat: bool) -> Setting:
    """The request fields for the profile's own special tokens. Only vLLM has any."""
    fields: Setting = {}
    if kind == "vllm" and not profile.add_special_tokens and not is_chat:
        fields["add_special_tokens"] = False
    if kind == "vllm" and profile.eos_token_id is not None:
        fields["stop_token_ids"] = as_ids(profile.eos_token_id)
    return fields
