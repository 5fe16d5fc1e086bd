"""Serves a model on Hugging Face Inference Endpoints, with the prompt and the defaults in handler_config.json."""

import contextlib
import functools
import hashlib
import importlib
import itertools
import json
import logging
import re
import sys
import threading
import types
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

Setting = dict[str, Any]  # generation parameters, by name
MOST = 10**9
RANGES = {  # of the parameters that a request may set
    "do_sample": (bool, 0, 1),
    "temperature": (float, 0, MOST),
    "top_p": (float, 0, 1),
    "top_k": (int, 0, MOST),
    "min_p": (float, 0, 1),
    "typical_p": (float, 1e-6, 1),
    "num_beams": (int, 1, MOST),
    "length_penalty": (float, -50, 50),
    "early_stopping": (bool, 0, 1),
    "repetition_penalty": (float, 1e-6, MOST),
    "no_repeat_ngram_size": (int, 0, MOST),
    "min_new_tokens": (int, 0, MOST),
    "max_new_tokens": (int, 1, MOST),
    "prompt_lookup_num_tokens": (int, 0, 64),
    "seed": (int, -(2**63), 2**64 - 1),  # a negative one means none
}
FOR_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "typical_p", "top_h", "epsilon_cutoff", "eta_cutoff"}
FOR_SAMPLING |= {"candidates", "select"}
FOR_BEAMS = {"length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty"}
# Other parameters that clients send. Unless a feature serves one, it is refused at any value that has an effect.
OF_PIPELINES = {"generate_parameters", "clean_up_tokenization_spaces", "truncation", "src_lang", "tgt_lang"}
NO_EFFECT = {"presence_penalty": 0, "frequency_penalty": 0, "top_n_tokens": 0, "min_length": 0, "candidates": 1, "n": 1}
NO_EFFECT |= {"best_of": 1, "num_return_sequences": 1, "num_beam_groups": 1, "encoder_repetition_penalty": 1}
NO_EFFECT |= {"epsilon_cutoff": 0, "eta_cutoff": 0, "diversity_penalty": 0, "encoder_no_repeat_ngram_size": 0}
OF_GENERATE = {*vars(transformers.GenerationConfig()), "logits_processor", "stopping_criteria", "tokenizer"}
REFUSED = {*OF_GENERATE, *OF_PIPELINES, *NO_EFFECT, "choices", "json_schema"} - {"use_cache"}
REFUSED |= {"stream", "max_tokens", "max_completion_tokens", "return_full_text", "return_tensors", "prefix", "echo"}
REFUSED |= {"adapter_id", "decoder_input_details", "details", "grammar", "truncate", "watermark", "logprobs"}
REFUSED |= {"logit_bias", "response_format", "select", "thinking_budget", "calibrate"}
LIMITS = {"request_chars": 8_000_000, "input_chars": 2_000_000, "stop_chars": 4_096, "nesting": 32, "batch": 256}
LIMITS |= {"work": 4_000_000, "num_beams": 64, "candidates": 64, "ngram": 1_024, "token_rules": 100_000}
PROFILE_FIELDS = {"template", "system", "shots", "chat", "chat_template", "chat_options", "add_special_tokens", "stop"}
PROFILE_FIELDS |= {"defaults", "locked", "temperature_samples", "limits", "strip_input", "strip_output", "attention"}
TRUTH = {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False, "off": False}
FIELD = re.compile(r"\{\{|\}\}|\{([^\W\d][\w -]*)\}")
BREAK = "\ufdd0"  # a noncharacter, which no token may reach across
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN's replans each step
SAMPLING_LOCK = vars(transformers).setdefault("_grugkit_turns", threading.RLock())  # torch has one seed per process
IS_VERSION_4 = transformers.__version__.startswith("4.")
HERE = Path(__file__).absolute().parent
PACKAGE = __name__.removesuffix(".handler") if __name__.endswith(".handler") else f"export_{uuid.uuid4().hex}"
log = logging.getLogger("grugkit.handler")


class Config(NamedTuple):
    profile: dict[str, Any]
    model: dict[str, Any]
    tokenizer: dict[str, Any]
    pool: Any = None  # finds the nearest few-shot examples


class Input(NamedTuple):
    fields: dict[str, str]  # for the template
    messages: Any = None
    tools: Any = None
    shots: Any = ()  # few-shot examples: the template's fields and a "reference"


class Prompt(NamedTuple):
    text: str
    ids: tuple[int, ...]
    input: Any = None
    shortened: bool = False


class Job(NamedTuple):
    prompt: Prompt
    setting: Setting
    seed: int | None = None
    start: int = 0  # of the new tokens, in what `generate` returns
    reasoning: Any = None
    prefix_length: int = 0  # the tokens of the prompt that a KV cache may stand in for


class Output(NamedTuple):
    text: str
    answer: str  # the text without any reasoning
    think: str = ""
    think_cut_off: bool | None = None
    tokens: Any = ()
    confidence: float | None = None


class EndpointHandler:
    def __init__(self, path: str = "") -> None:
        folder = Path(path or HERE)
        self.config = read_config(folder)
        source = find_model(folder, self.config.model)
        self.tokenizer = from_pretrained(self.config.tokenizer, source)
        dtype = self.config.model["dtype"]
        lacks_bfloat16 = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)
        if dtype == "bfloat16" and lacks_bfloat16:
            log.warning("Tuned in bfloat16, which this GPU lacks; serving in float16.")
            dtype = "float16"
        device_map = {"": 0} if torch.cuda.device_count() == 1 else "auto"  # which would offload a model that just fits
        self.model = load_model(self.config, source, dtype, device_map=device_map)
        self.model.generation_config = transformers.GenerationConfig(**self.config.model["generation_config"])
        job = make_job(self.config, Prompt("", ()), resolve_setting(self.config.profile, {}))
        generation_kwargs(self.tokenizer, job)  # defaults that cannot be served fail now, and not at each request
        self.speedups = feature("speedups") and feature("speedups").start(self)

    def __call__(self, data: Any) -> Any:
        inputs, overrides = read_request(data, self.config)
        seed = overrides.pop("seed", -1)
        setting = resolve_setting(self.config.profile, overrides)
        check_limit(self.config, "num_beams", setting["num_beams"])
        prompts = [build_prompt(self.tokenizer, self.config, each, setting) for each in inputs]
        if any(prompt.shortened for prompt in prompts):
            log.warning("An input was shortened to fit its prompt.")
        jobs = [make_job(self.config, prompt, setting, seed if seed >= 0 else None) for prompt in prompts]
        tokens = sum(len(job.prompt.ids) + job.setting["max_new_tokens"] for job in jobs)
        check_limit(self.config, "work", tokens * setting["num_beams"] * setting.get("candidates", 1))
        rare = feature("rare_parameters")
        with rare.guarding(self.config, setting, overrides) if rare else contextlib.nullcontext():
            outputs = self.answer(jobs)
        return reply(self.tokenizer, self.config, data, jobs, outputs)

    def answer(self, jobs: list[Job]) -> list[Output]:
        if feature("calibration") and feature("calibration").applies(jobs[0].setting):
            return [feature("calibration").answer(self, job) for job in jobs]
        generated = zip(jobs, self.generate(jobs), strict=True)
        return [read_output(self.tokenizer, self.config, job, tokens) for job, tokens in generated]

    def generate(self, jobs: list[Job]) -> list[list[int]]:
        """The new tokens of each job."""
        if jobs[0].setting.get("candidates", 1) > 1:
            return [feature("best_of").best_candidate(self, job) for job in jobs]
        if self.speedups:
            return self.speedups.generate(jobs)
        generated = []
        for job in jobs:
            output = call_model(self.model, [job.prompt.ids], generation_kwargs(self.tokenizer, job), job.seed)
            generated.append(output[0, job.start :].tolist())
        return generated


def read_request(data: Any, config: Config) -> tuple[list[Any], Setting]:
    """The inputs, and the parameters that override the defaults."""
    require(isinstance(data, dict), 'a request must be a JSON object such as {"inputs": "Hello"}')
    check_limit(config, "nesting", depth(data, most=200))
    check_limit(config, "request_chars", len(json.dumps(data, ensure_ascii=False)))
    if feature("client_formats"):
        data = feature("client_formats").in_usual_format(data, config)
    require(data.get("inputs") not in (None, []), 'the request needs inputs, as in {"inputs": "Hello"}')
    inputs = data["inputs"] if is_batch(data["inputs"]) else [data["inputs"]]
    check_limit(config, "batch", len(inputs))

    overrides: Setting = {}
    for name, value in sent_parameters(data).items():
        if value in (None, "", [], {}) or (value is False and name not in ("do_sample", "early_stopping")):
            continue
        if name in config.profile.get("locked", {}) or (name.endswith("_token_id") and name in config.profile):
            log.warning("Ignored the locked parameter %r.", name)
        elif name in ("stop", "stop_sequences", "stop_strings"):
            stops = value if isinstance(value, list) else [value]
            require(all(isinstance(stop, str) for stop in stops), f"stop_strings take texts, got {name}={value!r:.80}")
            check_limit(config, "stop_chars", sum(map(len, stops)))
            overrides["stop"] = [stop for stop in stops if stop]
        elif name in RANGES:
            overrides[name] = parse(name, value, *RANGES[name])
        elif feature("more_parameters") and feature("more_parameters").takes(name, config):
            overrides[name] = feature("more_parameters").read(name, value, config)
        elif value not in ("false", "do_not_truncate", NO_EFFECT.get(name)):
            remedy = "send max_new_tokens" if name.startswith("max_") else "leave it out"
            require(name not in REFUSED, f"this endpoint cannot serve {name}: {remedy}")
            log.warning("Ignored the unknown parameter %.80r.", name)
    check_limit(config, "ngram", overrides.get("no_repeat_ngram_size", 0))
    return inputs, overrides


def is_batch(inputs: Any) -> bool:
    return isinstance(inputs, list) and not any(isinstance(item, dict) and "role" in item for item in inputs)


def sent_parameters(data: dict[str, Any]) -> Setting:
    parameters = data.get("parameters") or {}
    require(isinstance(parameters, dict), 'parameters must be an object such as {"max_new_tokens": 64}')
    nested = parameters.get("generate_parameters") or {}  # from clients for summaries and translations
    require(isinstance(nested, dict), 'generate_parameters must be an object such as {"max_new_tokens": 64}')
    return {"stream": data.get("stream"), **nested, **parameters, "generate_parameters": None}


def parse(name: str, value: Any, kind: Any, low: float, high: float) -> Any:
    """The value in the type that `generate` wants. Clients also send "0.7" and "false"."""
    text = str(value).strip().lower()
    if kind is bool:
        is_valid = text in TRUTH or (name, text) == ("early_stopping", "never")
        require(is_valid, f"{name} must be true or false, got {value!r:.80}")
        return TRUTH.get(text, text)
    problem = f"{name} must be a {'whole ' if kind is int else ''}number from {low} to {high}, got {value!r:.80}"
    require(re.fullmatch(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d{1,3})?", text), problem)
    number = Decimal(text)
    require(Decimal(str(low)) <= number <= high and (kind is float or number == int(number)), problem)
    return kind(number)


def resolve_setting(profile: dict[str, Any], overrides: Setting) -> Setting:
    """The overrides over the defaults, less the parameters that this decoding mode does not use."""
    defaults = infer_decoding_mode(profile["defaults"])
    overrides = infer_decoding_mode(overrides, profile.get("temperature_samples", True))
    setting = defaults | overrides | profile.get("locked", {})
    if feature("lengths"):
        setting = feature("lengths").overlay(defaults, overrides, profile.get("locked", {}))
    return {name: value for name, value in setting.items() if is_active(name, setting)}


def infer_decoding_mode(values: Setting, temperature_samples: bool = True) -> Setting:
    """Add what the values imply: a temperature samples, sampling has one beam, and beams do not sample."""
    values = dict(values)
    if values.get("temperature", 1) < 1e-5:  # dividing by it could overflow
        del values["temperature"]
        values["do_sample"] = False
        if temperature_samples:
            values.setdefault("num_beams", 1)
    elif values.get("num_beams", 1) > 1:
        values.setdefault("do_sample", False)
    elif "temperature" in values and temperature_samples:
        values.setdefault("do_sample", True)
    if values.get("do_sample"):
        values.setdefault("num_beams", 1)
    return values


def is_active(name: str, setting: Any) -> bool:
    if name in FOR_SAMPLING:
        return setting["do_sample"] or (name == "top_k" and bool(setting.get("penalty_alpha")))  # contrastive search
    return name not in FOR_BEAMS or setting["num_beams"] > 1


def build_prompt(tokenizer: Any, config: Config, given: Any, setting: Setting) -> Prompt:
    input = read_input(config, given)._replace(shots=config.profile.get("shots", ()))
    left = config.model["context"] - setting.get("max_new_tokens", 1)
    most = config.model.get("max_input_tokens") or (left if left > 0 else config.model["context"] // 2)
    render = functools.partial(render_prompt, tokenizer, config)
    if config.profile.get("nearest_shots"):
        render = feature("few_shot").with_nearest_shots(render, config, input, most)
    if config.profile.get("shorten"):
        render = feature("truncation").truncating(render, tokenizer, config, most)
    prompt = render(input)
    require(prompt.ids, "the input is empty, and the prompt adds nothing to it")
    require(len(prompt.ids) <= most, f"the prompt has {len(prompt.ids)} tokens, and {most} fit; send less input")
    return prompt._replace(input=input)


def read_input(config: Config, given: Any) -> Input:
    """From a text, a conversation, or an object with either of them, the template's other fields and tools."""
    given = {"input": given.get("text"), **given} if isinstance(given, dict) else {"input": given}
    messages = given.get("messages") or (given["input"] if isinstance(given["input"], list) else None)
    if messages:
        require(config.tokenizer.get("has_chat_template"), "messages need a chat template; send a text")
        require(isinstance(messages, list), "messages must be a list")
        messages = [read_message(message) for message in messages]
        given["input"] = ""
    require(type(given["input"]) in (str, int, float, type(None)), "an input must be text, or an object of texts")
    names = template_fields(config.profile)
    missing = [name for name in names if given.get(name) is None]
    require(not missing, f"the template needs {', '.join(names)}, and the input has no {', '.join(missing)}")
    fields = {
        name: str(given[name]).strip() if config.profile.get("strip_input") else str(given[name]) for name in names
    }
    input = Input(fields, messages, given.get("tools") or None)
    if input.tools and "tools" not in names:
        require(config.tokenizer.get("takes_tools") and is_chat(config, input), "this endpoint cannot serve tools")
        are_schemas = isinstance(input.tools, list) and all(isinstance(tool, dict) for tool in input.tools)
        require(are_schemas, f"tools must be a list of JSON schemas, got {input.tools!r:.80}")
    check_limit(config, "input_chars", sum(len(str(part or "")) for part in (*fields.values(), messages, input.tools)))
    return input


def read_message(message: Any) -> dict[str, Any]:
    problem = f'messages must look like [{{"role": "user", "content": "Hi"}}], got {message!r:.80}'
    require(isinstance(message, dict) and isinstance(message.get("role"), str), problem)
    content = message.get("content")
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return message
    require("content" in message and isinstance(content, list | None), problem)  # OpenAI's clients may send parts
    is_text = all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content or ())
    require(is_text, "a message's content must be text; images and other media are not served")
    return message | {"content": "".join(part["text"] for part in content or ())}


def is_chat(config: Config, input: Input) -> bool:
    has_messages = input.messages or any(isinstance(shot.get("input"), list) for shot in input.shots)
    return bool(has_messages or (config.tokenizer.get("has_chat_template") and config.profile.get("chat") is not False))


def render_prompt(tokenizer: Any, config: Config, input: Input) -> Prompt:
    if is_chat(config, input) or "template" in config.profile:  # or else the input is a finished prompt
        input = Input(*escaped(input, config.tokenizer.get("turn_markers", ())))
    if not is_chat(config, input):
        return encode(tokenizer, as_text(config, input), config.profile.get("add_special_tokens", True))
    messages = as_messages(config, input)
    options = {"chat_template": config.profile.get("chat_template"), **config.profile.get("chat_options", {})}
    render = functools.partial(tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False, **options)
    if feature("tool_calls"):
        render = feature("tool_calls").with_parsed_arguments(render)
    try:
        text = render(messages, input.tools)
    except Exception as error:  # a template can raise any kind
        raise ValueError(f"the chat template cannot render these messages or tools: {error!r:.300}") from None
    return encode(tokenizer, text, add_special_tokens=False)


def escaped(data: Any, markers: list[str]) -> Any:
    """Break up the turn markers in a caller's text and in examples, so that they stay text."""
    if isinstance(data, dict):
        return {escaped(key, markers): escaped(value, markers) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [escaped(item, markers) for item in data]
    for marker in markers if isinstance(data, str) else ():
        data = data.replace(marker, marker[0] + BREAK + marker[1:])
    return data


def as_text(config: Config, input: Input) -> str:
    paragraphs = [config.profile.get("system")]
    for shot in input.shots:
        question, answer = fill(config.profile, read_input(config, shot).fields), shot["reference"]
        if question.endswith(" "):
            answer = answer.removeprefix(" ")
        elif not (question[-1:].isspace() or answer[:1].isspace()):
            question += " " if config.profile.get("template", "").endswith(":") else "\n"
        paragraphs.append(question + answer)
    return "\n\n".join(filter(None, [*paragraphs, fill(config.profile, input.fields)]))


def as_messages(config: Config, input: Input) -> list[dict[str, Any]]:
    """The system turns, the few-shot examples and the conversation. The template applies to its last user turn."""
    turns = [dict(turn) for turn in input.messages or [{"role": "user", "content": input.fields.get("input")}]]
    questions = [turn for turn in turns if turn["role"] == "user"]
    if questions:
        questions[-1]["content"] = fill(config.profile, input.fields | {"input": questions[-1]["content"] or ""})
    before = list(itertools.takewhile(lambda turn: turn["role"] == "system", turns))
    turns = turns[len(before) :]
    if not before and config.profile.get("system") is not None:
        before.append({"role": "system", "content": config.profile["system"]})
    for shot in input.shots:
        before += [turn for turn in as_messages(config, read_input(config, shot)) if turn["role"] != "system"]
        before.append({"role": "assistant", "content": shot["reference"]})
    return before + turns


def template_fields(profile: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(name for name in FIELD.findall(profile.get("template", "{input}")) if name))


def fill(profile: dict[str, Any], fields: dict[str, str]) -> str:
    values = {"{{": "{", "}}": "}"} | {"{" + name + "}": text for name, text in fields.items()}
    return FIELD.sub(lambda match: values[match[0]], profile.get("template", "{input}"))


def encode(tokenizer: Any, text: str, add_special_tokens: bool) -> Prompt:
    require(not re.search("[\ud800-\udfff]", text), "the input holds a lone surrogate, half of a character")
    first, *rest = text.split(BREAK)
    ids = tokenizer(first, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
    if add_special_tokens and ids[:2] == [tokenizer.bos_token_id] * 2 and text.startswith(tokenizer.bos_token):
        ids = ids[1:]
    if rest:
        end = -1 if add_special_tokens and ids[-1:] == [tokenizer.eos_token_id] else len(ids)  # T5's tokenizer adds it
        ids[end:end] = itertools.chain(*tokenizer(rest, add_special_tokens=False, verbose=False)["input_ids"])
    return Prompt(text.replace(BREAK, ""), tuple(ids))


def make_job(config: Config, prompt: Prompt, setting: Setting, seed: int | None = None) -> Job:
    start = 1 if config.model.get("is_encoder_decoder") else len(prompt.ids)
    setting = config.model["generation_config"] | setting
    if feature("lengths"):
        setting = feature("lengths").in_new_tokens(config, setting, start)
    setting["max_new_tokens"] = min(setting["max_new_tokens"], config.model["context"] - start)
    reasoning = None
    if config.profile.get("think_tags"):  # the profile's stop strings then count only in the answer
        reasoning = feature("reasoning").Reasoning.of(config, prompt)
    elif config.profile.get("stop"):
        setting["stop_strings"] = [*config.profile["stop"], *(setting.get("stop_strings") or ())]
    return Job(prompt, setting, seed if setting["do_sample"] else None, start, reasoning)


def generation_kwargs(tokenizer: Any, job: Job) -> Setting:
    def has_stop(ids: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
        texts = tokenizer.batch_decode(ids[:, job.start :])
        return torch.tensor([any(stop in text for stop in stops) for text in texts], device=ids.device)

    kwargs = {"use_cache": True, **job.setting, "stop_strings": None, "prompt_lookup_num_tokens": None}
    stops = kwargs.pop("stop", None)  # a request's own, for which `stop_criteria` would be too slow
    criteria = [stops and has_stop, stop_criteria(tokenizer, *job.setting.get("stop_strings") or ())]
    kwargs |= {"logits_processor": [], "stopping_criteria": list(filter(None, criteria))}
    for module in filter(None, map(feature, ("reasoning", "penalties", "constraints", "best_of", "rare_parameters"))):
        module.add_to_kwargs(kwargs, tokenizer, job)
    unserved = kwargs.keys() - OF_GENERATE
    require(not unserved, f"this export has no code for the default {', '.join(unserved)}; export again")
    return kwargs


@functools.lru_cache(maxsize=8)  # building one reads the whole vocabulary
def stop_criteria(tokenizer: Any, *stops: str) -> Any:
    try:
        return transformers.StopStringCriteria(tokenizer, list(stops)) if stops else None
    except ValueError:
        log.warning("This tokenizer cannot write the stop strings %s, so they never stop it.", list(stops))
        return None


def call_model(model: Any, rows: Any, kwargs: Setting, seed: int | None = None) -> Any:
    """`model.generate`. A seed holds for this call alone."""
    ids = torch.tensor(rows, device=main_device(model))
    kwargs = {"attention_mask": torch.ones_like(ids), **kwargs}
    kwargs["logits_processor"] = [RefuseOverflow(), *kwargs.get("logits_processor", ())]
    kind = ids.device.type
    gpus = [] if kind == "cpu" else range(getattr(torch, kind).device_count())
    lock = SAMPLING_LOCK if kwargs["do_sample"] else contextlib.nullcontext()
    with lock, torch.random.fork_rng(gpus, enabled=seed is not None, device_type=kind), sdpa_kernel(ATTENTION):
        if seed is not None:
            torch.manual_seed(seed)
        return model.generate(input_ids=ids, **kwargs)


class RefuseOverflow:  # a class, since `generate` inspects a plain function slowly, at every token
    def __call__(self, ids: Any, scores: torch.Tensor) -> torch.Tensor:
        if not scores.max() < torch.inf:  # `generate` would take the argmax of NaN, and give an empty reply
            raise FloatingPointError("a score is not finite. If the model overflows in float16, use dtype='bfloat16'")
        return scores


def main_device(model: Any) -> torch.device:
    if model.device.type == "meta" and hasattr(model, "_hf_hook"):  # its first weight is offloaded
        return torch.device(model._hf_hook.execution_device or 0)
    return model.device


def reply(tokenizer: Any, config: Config, data: dict[str, Any], jobs: list[Job], outputs: list[Output]) -> Any:
    keys = config.profile.get("reply") or {"generated_text": "text"}
    if data.get("parameters") and data["parameters"].keys() <= OF_PIPELINES:
        keys = {"summary_text": "answer", "translation_text": "answer"} | keys  # a pipeline's clients read these
    if feature("client_formats"):
        return feature("client_formats").reply(tokenizer, config, data, zip(jobs, outputs, strict=True), keys)
    return [{key: getattr(output, name) for key, name in keys.items()} for output in outputs]


def read_output(tokenizer: Any, config: Config, job: Job, tokens: Any) -> Output:
    if job.reasoning:
        output = job.reasoning.read(tokenizer, job, tokens)
    else:
        text = decode(tokenizer, job, tokens, config.profile.get("stop", ()))
        output = Output(text, text, tokens=tokens)
    if config.profile.get("strip_output") or job.setting.get("choices"):
        return output._replace(text=output.text.strip(), answer=output.answer.strip())
    return output


def decode(tokenizer: Any, job: Job, tokens: Any, stops: Any = (), skip_special_tokens: bool = True) -> str:
    """The text before any of `stops`, and up to the end of a stop string of the request's."""
    text = tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)
    for stop in job.setting.get("stop", ()):
        text = "".join(text.partition(stop)[:2])
    for stop in stops:
        text = text.partition(stop)[0]
    if stops and skip_special_tokens and feature("special_tokens"):
        return feature("special_tokens").before_special_stops(text, tokenizer, job, tokens, stops)
    return text


def read_config(folder: Path) -> Config:
    stored = json.loads((folder / "handler_config.json").read_bytes())
    require(stored["format_version"] == 2, "handler_config.json is not of this handler.py's format; export again")
    profile, features = stored["profile"], stored.get("features", {})  # each module, and the fields that it reads
    for name in features:
        require(feature(name), f"handler_config.json needs handler_features/{name}.py; export again")
    for name in profile.keys() - PROFILE_FIELDS.union(*features.values()):
        is_as_exported = profile[name] == stored["model"].get("derived_from", {}).get(name)
        require(is_as_exported, f"this export has no code for the {name} in handler_config.json; export again")
    pool = feature("few_shot").read_pool(folder, profile) if profile.get("nearest_shots") else None
    return Config(profile, stored["model"], stored["tokenizer"], pool)


def find_model(folder: Path, model: dict[str, Any]) -> str:
    """The model in the folder, or else the one that was tuned."""
    source = str(folder) if (folder / model.get("marker", "config.json")).exists() else model["name"]
    weights = sorted(Path(source).glob(model.get("weight_files", "model*.safetensors")))
    if weights and model.get("digest") not in (None, weights_digest(weights)):
        log.warning("These defaults were tuned for other weights than those in %s. Tune again.", source)
    return source


def weights_digest(files: list[Path]) -> str:
    """Hash 256 sampled chunks of each weight file."""
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        with file.open("rb") as stream:
            for start in range(0, size, max(size // 256, 16384)):
                stream.seek(start)
                digest.update(stream.read(16384))
    return digest.hexdigest()[:16]


def load_model(config: Config, source: str, dtype: str, **options: Any) -> Any:
    options["torch_dtype" if IS_VERSION_4 else "dtype"] = dtype
    options["attn_implementation"] = config.profile.get("attention")
    if config.model.get("quantized"):
        options |= feature("quantization").loading_options(config.profile.get("quantize"), dtype)
    model, report = from_pretrained(config.model, source, output_loading_info=True, **options)
    missing = sorted(report["missing_keys"])
    problem = f"{source} lacks {len(missing)} of the weights of {type(model).__name__}, such as {missing[:1]}"
    require(not missing, f"{problem}, which would stay random; name the class that saved it as the profile's `loader`")
    return feature("adapter").with_adapter(model, source, config.model) if config.model.get("adapter") else model


def from_pretrained(entry: dict[str, Any], source: str, **options: Any) -> Any:
    """Load the config's `model` or its `tokenizer`."""
    options = {"revision": entry.get("revision"), **entry.get("options", {}), **options}
    if IS_VERSION_4:
        options |= entry.get("options_in_transformers_4", {})
    loader = getattr(transformers, entry["class"])
    if "base" in entry:
        return feature("base_weights").from_pretrained(loader, entry["base"], options)
    return loader.from_pretrained(source, **options)


@functools.cache
def feature(name: str) -> Any:
    """A module of handler_features/, or None if this export lacks it."""
    if not (HERE / "handler_features" / f"{name}.py").is_file():
        return None
    if PACKAGE not in sys.modules:  # an endpoint runs this file by its path, and its folder is no package yet
        sys.modules[PACKAGE] = types.ModuleType(PACKAGE)
        sys.modules[PACKAGE].__path__ = [str(HERE)]
        importlib.invalidate_caches()
    return importlib.import_module(f"{PACKAGE}.handler_features.{name}")


def check_limit(config: Config, name: str, size: int) -> None:
    limit = config.profile.get("limits", {}).get(name, LIMITS[name])
    require(size <= limit, f"request too large: {name} is {size:,}, over the limit of {limit:,} (limits.{name})")


def depth(data: Any, most: int) -> int:
    if not isinstance(data, dict | list) or not most:
        return 0
    return 1 + max((depth(item, most - 1) for item in (data.values() if isinstance(data, dict) else data)), default=0)


def require(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)
