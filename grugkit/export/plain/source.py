"""The code of a plain handler, rendered from `handler.py.jinja` for one profile and model."""

import json
from pathlib import Path
from typing import Any

import jinja2

from ...serving.checkpoint import MODEL_MARKERS, choose_loader
from ...serving.jobs import stop_criteria_for
from ...serving.profile import Profile
from .config import own_parameters
from .copying import copy_of, import_lines
from .facts import Facts

LINE_LENGTH = 120
IMPORTS = {(module, None) for module in ("contextlib", "json", "logging", "torch", "transformers")}
FROM_IMPORTS = {("pathlib", "Path"), ("typing", "Any")}
SELECTOR_NAMES = {"consensus": "by_consensus", "vote": "by_vote", "vote_number": "by_number_vote"}
TUNED_FIELDS = ("defaults", "template", "system", "shots", "chat_options")  # a retune changes these
DATA_FIELDS = ("chat_template", "locked", "clamps", "aliases", "stop")  # the code reads these, if it has them at all


def handler_source(config: dict[str, Any], facts: Facts) -> str:
    profile = Profile.from_dict(config["profile"])
    variables = {"profile": profile, **_feature_variables(profile, facts)}
    variables |= _loading_variables(config, profile, facts)
    variables |= _request_variables(profile, facts)
    variables |= _reply_variables(profile, variables)

    tunable = [*TUNED_FIELDS, *(name for name in DATA_FIELDS if name in config["profile"])]
    if variables["reads_tags"]:
        tunable.append("think_tags")
    if variables["budget"]:
        tunable.append("thinking_message")
    variables["tunable"] = set(tunable)
    variables["fixed"] = {name: value for name, value in config["profile"].items() if name not in tunable}
    copy = copy_of(_names_to_copy(profile, variables))
    imports = {*IMPORTS, *FROM_IMPORTS, *copy.imports}
    if variables["renders_chat"]:
        imports.add(("jinja2", None))
    variables |= {"imports": import_lines(imports), "copied": copy.code}

    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"literal": _literal, "assigned_to": _assignment, "mapping": _mapping}
    template = environment.from_string(Path(__file__).with_name("handler.py.jinja").read_text(encoding="utf-8"))
    return template.render(variables, call=_call)


def _feature_variables(profile: Profile, facts: Facts) -> dict[str, Any]:
    own = own_parameters(profile)
    setting = {**profile.defaults, **profile.locked}
    rules = {"consensus", "vote", setting.get("select")}  # the code that reads numbers is long
    return {
        "own_parameters": set(own),
        "penalties": "presence_penalty" in own,
        "candidates": "candidates" in own,
        "selectors": {rule: name for rule, name in SELECTOR_NAMES.items() if rule in rules},
        "budget": "thinking_budget" in own,
        "schema": "json_schema" in own,
        "forced_bos": facts.server.seq2seq and setting.get("forced_bos_token_id") is not None,
    }


def _loading_variables(config: dict[str, Any], profile: Profile, facts: Facts) -> dict[str, Any]:
    checkpoint = facts.checkpoint
    own_tokenizer = checkpoint.tokenizer_place == checkpoint.own
    marker = None  # the file which shows that the handler's own folder holds the model
    if checkpoint.adapter:
        marker = "adapter_config.json"
    elif own_tokenizer:
        marker = next(name for name in MODEL_MARKERS if (checkpoint.own.folder / name).is_file())
    variables = {
        "loader": choose_loader(checkpoint.config, profile).__name__,
        "tokenizer_class": facts.tokenizer_class,
        "version_4": facts.version_4,
        "marker": marker,
        "own_tokenizer": own_tokenizer,
        "separate_weights": "weights" in config["plain"],
        "adapter": checkpoint.adapter,
        "is_quantised": checkpoint.is_quantised,
        "seq2seq": facts.server.seq2seq,
        "bfloat16": config["model"]["dtype"] == "bfloat16",
        "mends_overflow": profile.defaults.get("remove_invalid_values"),
        "gated": bool(profile.weights),
        "token": "",
        "trust": "",
    }
    if profile.weights:
        variables["token"] = ', "token": hub_token()'
    if config["model"].get("trust_remote_code"):
        variables["trust"] = ", trust_remote_code=True"
    return variables


def _request_variables(profile: Profile, facts: Facts) -> dict[str, Any]:
    tokenizer = facts.checkpoint.tokenizer
    can_chat = facts.server.prompter.can_chat
    chat = profile.chat
    if chat is None:
        chat = can_chat
    takes_text = "text" in profile.accepts
    takes_messages = "messages" in profile.accepts and can_chat
    top_level = [name for name in profile.top_level if name != "messages"]
    has_bos = tokenizer.bos_token_id is not None
    return {
        "takes_text": takes_text,
        "takes_messages": takes_messages,
        "renders_chat": chat or takes_messages,
        "renders_calls": takes_messages and "tool_calls" in str(facts.chat_template or tokenizer.chat_template),
        "renders_text": not chat and (takes_text or not takes_messages),
        "adds_bos": profile.add_special_tokens and has_bos and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id,
        "top_level": sorted(
            top_level, key=lambda name: name in profile.aliases
        ),  # of two names for one, the later wins
        "stops_early": stop_criteria_for(tokenizer, tuple(profile.stop)) is not None,
    }


def _reply_variables(profile: Profile, features: dict[str, Any]) -> dict[str, Any]:
    values = set(profile.reply.values())
    reasoning = bool(profile.think_tags and values & {"think", "answer"})
    stops_in_answer = bool(profile.think_tags and profile.stop)
    compares_answers = bool(profile.think_tags and features["candidates"])
    reads_tags = reasoning or stops_in_answer or compares_answers or features["budget"]
    strip = ""
    if profile.strip_output:
        strip = ".strip()"
    expressions = {
        "text": "text" + strip,
        "answer": "text" + strip,
        "think": '""',
        "new_tokens": "len(tokens)",
        "requested_new_tokens": "requested",
    }
    if reasoning:
        expressions |= {"think": 'parts["think"]', "answer": 'parts["answer"]'}
    return {
        "reasoning": reasoning,
        "stops_in_answer": stops_in_answer,
        "compares_answers": compares_answers,
        "reads_tags": reads_tags,
        "strip": strip,
        "reply": {key: expressions[name] for key, name in profile.reply.items() if name != "full_text"},
        "full_text_keys": [key for key, name in profile.reply.items() if name == "full_text"],
        "needs_text": reads_tags or "full_text" in values,  # of the prompt
        "needs_completion": not reasoning or bool(values & {"text", "full_text"}),
        "always_a_list": profile.reply_in_list and not profile.batch_key,
    }


def _names_to_copy(profile: Profile, variables: dict[str, Any]) -> list[str]:
    """The definitions in `serving/` that the template names."""
    constrained = variables["budget"] or variables["schema"]
    splits = variables["reasoning"] or variables["compares_answers"]
    needed_for = {
        "ATTENTION": True,
        "sdpa_kernel": True,
        "refuse_overflow": not variables["mends_overflow"],
        "supports_bfloat16": variables["bfloat16"],
        "quantization_config": profile.quantize,
        "clamp": profile.clamps,
        "penalised": variables["penalties"],
        "with_arguments_as_objects": variables["renders_calls"],
        "before_stop": profile.stop,
        "opens_reasoning": variables["reads_tags"],
        "text_of_reasoner": variables["stops_in_answer"],
        "AnswerStop": variables["stops_in_answer"],
        "special_tokens_in": splits,
        "split_reasoning": splits,
        "with_adapter": variables["adapter"],
        "hub_token": variables["gated"],
        "Constrained": constrained,
        "FromSecondToken": constrained and variables["forced_bos"],
        "Reasoning": variables["budget"],
        "THINKING_MESSAGE": variables["budget"],
        "json_answer": variables["schema"],
        "as_ids": variables["schema"] or variables["candidates"],
        "JsonAfterReasoning": variables["schema"] and variables["budget"],
    }
    names = [name for name, is_needed in needed_for.items() if is_needed]
    if variables["candidates"]:
        names += ["candidate_seeds", "without_padding", *variables["selectors"].values()]
    return names


def _literal(value: Any) -> str:
    """Python code for plain data, in the style of ruff's formatter."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict | list | tuple | set):
        opening, items, closing = _parts(value)
        return opening + ", ".join(items) + closing
    return repr(value)


def _parts(value: Any) -> tuple[str, list[str], str]:
    if isinstance(value, dict):
        return "{", [f"{_literal(key)}: {_literal(item)}" for key, item in value.items()], "}"
    if isinstance(value, set):
        return "{", [_literal(item) for item in sorted(value)], "}"
    return "[", [_literal(item) for item in value], "]"


def _assignment(value: Any, name: str, comment: str = "") -> str:
    """The comment follows a short statement, and stands above a long one."""
    line = f"{name} = {_literal(value)}"
    if comment:
        line += f"  # {comment}"
    if len(line) <= LINE_LENGTH:
        return line
    statement = _wrapped(f"{name} = ", *_parts(value))
    if isinstance(value, dict) and "\n" in statement:
        entries = [_entry(key, item) for key, item in value.items()]
        statement = "\n".join([f"{name} = {{", *entries, "}"])
    return f"# {comment.capitalize()}.\n{statement}"


def _entry(key: str, value: Any) -> str:
    start = f"    {_literal(key)}: "
    if not isinstance(value, dict | list):
        return f"{start}{_literal(value)},"
    opening, items, closing = _parts(value)
    return _wrapped(start, opening, items, closing + ",")


def _mapping(expressions: dict[str, str], start: str) -> str:
    return _wrapped(start, "{", [f"{_literal(key)}: {code}" for key, code in expressions.items()], "}")


def _call(function: str, arguments: str) -> str:
    """A statement in a method."""
    line = f"        {function}({arguments})"
    if len(line) <= LINE_LENGTH:
        return line
    return f"        {function}(\n            {arguments}\n        )"


def _wrapped(start: str, opening: str, items: list[str], closing: str) -> str:
    """A collection on one line if it fits, and else with a line for each item."""
    line = start + opening + ", ".join(items) + closing
    if len(line) <= LINE_LENGTH:
        return line
    indent = start.removesuffix(start.lstrip())
    return "\n".join([start + opening, *(f"{indent}    {item}," for item in items), indent + closing])
