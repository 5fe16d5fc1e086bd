"""Serves a model on Hugging Face Inference Endpoints, with the prompt and the defaults in handler_config.json."""

import hashlib
import json
import logging
import re
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

log = logging.getLogger("grugkit.handler")
Setting = dict[str, Any]
IS_VERSION_4 = transformers.__version__.startswith("4.")
PARTS: list[Any] = []  # each part adds itself
FIELD = re.compile(r"\{\{|\}\}|\{([^\W\d][\w -]*)\}")
TRUTH = {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False, "off": False}
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN's replans each step


class Prompt(NamedTuple):
    text: str
    ids: tuple[int, ...]
    shortened: bool = False
    opening: int = 0  # how many of its first tokens a cache may stand in for


class Job(NamedTuple):
    prompt: Prompt
    keywords: Setting  # for `generate`
    seed: int | None = None
    tokens: Any = None  # its new tokens, if a batch has generated them


class EndpointHandler:
    def __new__(cls, path: str = "") -> Any:
        """Each part in this file is a subclass that extends some of the steps below. The handler has them all."""
        return object.__new__(type("WithParts", (*reversed(PARTS), cls), {}))

    def __init__(self, path: str = "") -> None:
        folder = Path(path or Path(__file__).parent)
        config = json.loads((folder / "handler_config.json").read_bytes())
        require(config["format_version"] == 1, "handler_config.json is newer than handler.py; export both again")
        self.profile = config["profile"]  # it leaves out the fields that are at their default
        self.tuned = config.get("model", {})
        self.facts = config.get("facts", {})  # what the export worked out from the model and the profile
        self.load(folder)

    def load(self, folder: Path) -> None:
        """Load the model in the folder, or else the one that was tuned."""
        missing = set(self.facts.get("parts", ["Discovery"])) - {part.__name__ for part in PARTS}
        require(not missing, f"handler_config.json needs the parts {missing}, which handler.py lacks; export again")
        for name, value in (self.profile["defaults"] | self.profile).items():
            is_served = name in self.facts["editable"] or value == self.facts["fixed"].get(name)
            require(is_served, f"handler.py has no code for the {name} in handler_config.json; export again")
        loading = self.facts["loading"]
        source = str(folder) if (folder / loading["marker"]).exists() else self.tuned["name"]
        self.tokenizer = self.from_pretrained("tokenizer", source)
        options = {"torch_dtype" if IS_VERSION_4 else "dtype": self.tuned["dtype"], "device_map": "auto"}
        self.model = self.from_pretrained("model", source, attn_implementation=self.profile.get("attention"), **options)
        self.model.generation_config = transformers.GenerationConfig(**self.facts["keywords"])
        weights = sorted(Path(source).glob(loading["weights"]))
        if weights and loading["digest"] not in (None, weights_digest(weights)):
            log.warning("These defaults were tuned for other weights than those in %s. Tune again.", source)

    def from_pretrained(self, what: str, source: str, **options: Any) -> Any:
        entry = self.facts["loading"][what]
        options = {**entry["options"], **(entry["in_transformers_4"] if IS_VERSION_4 else {}), **options}
        return getattr(transformers, entry["class"]).from_pretrained(source, **options)

    def __call__(self, data: Any) -> Any:
        require(isinstance(data, dict), f"a request must be a JSON object such as {self.facts['request']}")
        self.check_limit("nesting", depth(data, most=200))
        self.check_limit("request_chars", len(json.dumps(data, ensure_ascii=False)))
        inputs, _ = self.inputs(data)
        self.check_limit("batch", len(inputs))
        changes = self.changes(data)
        seed = changes.pop("seed", -1)
        setting = self.setting(changes)
        self.check_limit("num_beams", setting["num_beams"])
        jobs = [self.job(self.prompt(given, setting), setting, seed if seed >= 0 else None) for given in inputs]
        tokens = sum(len(job.prompt.ids) + job.keywords["max_new_tokens"] for job in jobs)
        self.check_limit("work", tokens * setting["num_beams"] * setting.get("candidates", 1))
        return [self.reply(values, data) for values in self.answers(jobs, setting)]

    def inputs(self, data: dict[str, Any]) -> tuple[list[Any], bool]:
        """The inputs, and whether they came as a list."""
        given: Any = data.get("inputs")
        require(given not in (None, []), f"the request needs inputs, as in {self.facts['request']}")
        is_list = isinstance(given, list) and not any(isinstance(item, dict) and "role" in item for item in given)
        return given if is_list else [given], is_list

    def sent(self, data: dict[str, Any]) -> Setting:
        """The parameters as they were sent. Clients for summaries and translations nest them."""
        parameters = data.get("parameters") or {}
        require(isinstance(parameters, dict), 'parameters must be an object such as {"max_new_tokens": 64}')
        nested = parameters.get("generate_parameters") or {}
        require(isinstance(nested, dict), 'generate_parameters must be an object such as {"max_new_tokens": 64}')
        return {"stream": data.get("stream"), **nested, **parameters, "generate_parameters": None}

    def changes(self, data: dict[str, Any]) -> Setting:
        """Each parameter that asks for something is honoured, or refused, or else logged as locked or unknown."""
        changes = {}
        for name, value in self.sent(data).items():
            name = self.facts["aliases"].get(name, name)
            rule = self.facts["rules"].get(name)
            if value in (None, "", [], {}) or (value is False and rule != ["true or false"]):
                continue
            if rule and name not in self.profile.get("locked", {}):
                changes[name] = self.checked(name, value)
            elif value not in ("false", self.facts["off"].get(name)):
                for reason, names in self.facts["refused"].items():
                    require(name not in names, f"this handler cannot serve {name}: {reason}")
                log.warning("Ignored the locked or unknown parameter %.80r.", name)
        return changes

    def checked(self, name: str, value: Any) -> Any:
        if name != "stop":
            return parsed(name, value, *self.facts["rules"][name])
        stops = value if isinstance(value, list) else [value]
        require(all(isinstance(stop, str) for stop in stops), f"stop and stop_strings take texts, got {value!r:.80}")
        self.check_limit("stop_chars", sum(map(len, stops)))
        return [stop for stop in stops if stop]

    def setting(self, changes: Setting) -> Setting:
        """The changes over the defaults, less the parameters that this way of decoding does not use."""
        changes = spell_out(changes, self.profile.get("temperature_samples", True))
        setting = spell_out(self.profile["defaults"]) | changes | self.profile.get("locked", {})
        is_on = {"sampling": setting["do_sample"], "beams": setting["num_beams"] > 1, None: True}
        is_on["greedy"] = not is_on["sampling"] and not is_on["beams"]
        return {name: value for name, value in setting.items() if is_on[self.facts["needs"].get(name)]}

    def room(self, setting: Setting) -> int:
        """The most tokens that a prompt may have."""
        context = self.facts["context"]
        left = context - setting.get("max_new_tokens", 1)
        return self.facts["max_input_tokens"] or (left if left > 0 else context // 2)

    def prompt(self, given: Any, setting: Setting) -> Prompt:
        room = self.room(setting)
        prompt = self.render(self.read_input(given), room)
        require(prompt.ids, "the input is empty, and the prompt adds nothing to it")
        limit = self.facts["max_input_tokens"] or self.facts["context"]
        problem = f"the prompt has {len(prompt.ids)} tokens, and {room} fit (the limit is {limit})"
        require(len(prompt.ids) <= room, f"{problem}; send less input, or set shorten='end' in the profile")
        return prompt

    def read_input(self, given: Any) -> dict[str, Any]:
        given = {"input": given.get("text"), **given} if isinstance(given, dict) else {"input": given}
        is_chat = isinstance(given["input"], list) or given.get("messages")
        require(not is_chat, "messages need a chat template, and the tokenizer has none; send a text")
        require(type(given["input"]) in (str, int, float, type(None)), "an input must be text, or an object of texts")
        names = [name for name in FIELD.findall(self.profile.get("template", "{input}")) if name]
        require("tools" in names or not given.get("tools"), "this handler has no code for tools, or no template")
        missing = [name for name in names if given.get(name) is None]
        require(not missing, f"the template needs {', '.join(names)}, and the input has no {', '.join(missing)}")
        fields = {name: str(given[name]) for name in names}
        self.check_limit("input_chars", sum(map(len, fields.values())))
        return {"fields": fields}

    def fill(self, fields: dict[str, str]) -> str:
        values = {"{{": "{", "}}": "}"} | {"{" + name + "}": text for name, text in fields.items()}
        return FIELD.sub(lambda match: values[match[0]], self.profile.get("template", "{input}"))

    def compose(self, input: dict[str, Any]) -> Any:
        paragraphs = [self.profile.get("system"), *input.get("before", ()), self.fill(input["fields"])]
        return "\n\n".join(text for text in paragraphs if text)

    def render(self, input: dict[str, Any], room: int) -> Prompt:
        return self.encode(self.compose(input), self.profile.get("add_special_tokens", True))

    def encode(self, text: str, add_special_tokens: bool) -> Prompt:
        require(not re.search("[\ud800-\udfff]", text), "the input holds a lone surrogate, half of a character")
        ids = self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        bos = self.tokenizer.bos_token_id
        if add_special_tokens and ids[:2] == [bos, bos] and text.startswith(self.tokenizer.bos_token):
            ids = ids[1:]
        return Prompt(text, tuple(ids))

    def job(self, prompt: Prompt, setting: Setting, seed: int | None = None) -> Job:
        keywords = self.facts["keywords"] | setting
        keywords["max_new_tokens"] = min(keywords["max_new_tokens"], self.facts["context"] - self.start(prompt))
        return Job(prompt, keywords, seed if setting["do_sample"] else None)

    def start(self, prompt: Prompt) -> int:
        """Where the new tokens begin in the output: after a decoder's start token, or after the prompt."""
        return 1 if self.model.config.is_encoder_decoder else len(prompt.ids)

    def arguments(self, job: Job) -> Setting:
        def has_stopped(ids: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
            texts = self.tokenizer.batch_decode(ids[:, self.start(job.prompt) :])
            return torch.tensor([any(stop in text for stop in stops) for text in texts], device=ids.device)

        arguments = {"use_cache": True, **job.keywords, "logits_processor": []}
        stops = arguments.pop("stop", [])
        return arguments | {"stopping_criteria": [has_stopped] if stops else []}

    def generate(self, job: Job, rows: int = 1) -> list[list[int]]:
        """The new tokens of each row."""
        ids = torch.tensor([job.prompt.ids] * rows, device=main_device(self.model))
        output = self.call_model(job, ids, torch.ones_like(ids), self.arguments(job))
        return output[:, self.start(job.prompt) :].tolist()

    def call_model(self, job: Job, ids: torch.Tensor, mask: torch.Tensor, arguments: Setting) -> Any:
        """A seed holds for this call alone."""
        kind = ids.device.type
        gpus = [] if kind == "cpu" else range(getattr(torch, kind).device_count())
        with torch.random.fork_rng(gpus, enabled=job.seed is not None, device_type=kind), sdpa_kernel(ATTENTION):
            if job.seed is not None:
                torch.manual_seed(job.seed)
            return self.model.generate(input_ids=ids, attention_mask=mask, **arguments)

    def decode(self, job: Job, tokens: Any, skip_special_tokens: bool = True) -> str:
        text = self.tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)
        for stop in job.keywords.get("stop", []):  # the last token may run past it
            before, found, _ = text.partition(stop)
            text = before + found
        return text

    def read(self, job: Job, tokens: Any) -> dict[str, Any]:
        """What a reply can say of one generation. Its "answer" is the text that a sweep scores."""
        text = self.decode(job, tokens)
        return {"text": text, "answer": text}

    def answer(self, job: Job, setting: Setting) -> dict[str, Any]:
        return self.read(job, job.tokens or self.generate(job)[0])

    def answers(self, jobs: list[Job], setting: Setting) -> list[dict[str, Any]]:
        return [self.answer(job, setting) for job in jobs]

    def reply(self, values: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
        keys = self.profile.get("reply", {"generated_text": "text"})
        if isinstance(data.get("parameters"), dict) and set(data["parameters"]) <= set(self.facts["pipeline"]):
            keys = {"summary_text": "answer", "translation_text": "answer"} | keys  # a pipeline's clients read these
        return {key: values[name] for key, name in keys.items() if name in values}

    def limit(self, name: str) -> int:
        return self.profile.get("limits", {}).get(name, self.facts["limits"][name])

    def check_limit(self, name: str, size: int) -> None:
        limit = self.limit(name)
        require(size <= limit, f"{name} is {size:,}, over the limit of {limit:,}; the profile's limits can raise it")


def parsed(name: str, value: Any, kind: str, low: float = 0, high: float = 0) -> Any:
    """A value in the type that `generate` wants. Clients also send "0.7" and "false"."""
    text = str(value).strip().lower()
    if kind == "true or false":
        is_never = name == "early_stopping" and text == "never"
        require(text in TRUTH or is_never, f"{name} must be {kind}, got {value!r:.80}")
        return TRUTH.get(text, text)
    problem = f"{name} must be {kind} from {low} to {high}, got {value!r:.80}"
    require(re.fullmatch(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d{1,3})?", text), problem)
    number = Decimal(text)
    require(Decimal(str(low)) <= number <= high and (kind == "a number" or number == int(number)), problem)
    return float(number) if kind == "a number" else int(number)


def spell_out(changes: Setting, temperature_samples: bool = True) -> Setting:
    """Add what the changes imply: a temperature samples, sampling has one beam, and beams do not sample."""
    changes = dict(changes)
    if changes.get("temperature", 1) < 1e-5:  # dividing by it could overflow
        del changes["temperature"]
        changes["do_sample"] = False
        if temperature_samples:
            changes.setdefault("num_beams", 1)
    elif changes.get("num_beams", 1) > 1:
        changes.setdefault("do_sample", False)
    elif "temperature" in changes and temperature_samples:
        changes.setdefault("do_sample", True)
    if changes.get("do_sample"):
        changes.setdefault("num_beams", 1)
    return changes


def weights_digest(files: list[Path]) -> str:
    """Tells checkpoints apart wherever they lie, from 256 stretches of each file."""
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        with file.open("rb") as stream:
            for start in range(0, size, max(size // 256, 16384)):
                stream.seek(start)
                digest.update(stream.read(16384))
    return digest.hexdigest()[:16]


def main_device(model: Any) -> torch.device:
    """Where a model takes its inputs. If its first weight is offloaded, `model.device` is "meta"."""
    if model.device.type == "meta" and hasattr(model, "_hf_hook"):
        return torch.device(model._hf_hook.execution_device or 0)
    return model.device


def depth(data: Any, most: int) -> int:
    if not isinstance(data, dict | list) or not most:
        return 0
    return 1 + max((depth(item, most - 1) for item in (data.values() if isinstance(data, dict) else data)), default=0)


def require(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)
