"""Serve a model on Hugging Face Inference Endpoints, as `handler_config.json` describes.

grugkit measures through this file and exports it byte for byte, so what is measured is what is served. To change
its behaviour, edit the config. It needs only torch and transformers (4.51 or later), and peft for adapters.

In order: parameters, the profile, loading, prompts, generating, requests, and `EndpointHandler`.
"""

import bisect
import contextlib
import dataclasses
import difflib
import functools
import hashlib
import importlib.util
import json
import logging
import math
import os
import re
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
import transformers

CONFIG_NAME = "handler_config.json"
FORMAT_VERSION = 1
IS_VERSION_4 = transformers.__version__.startswith("4.")

log = logging.getLogger("grugkit.handler")
Setting = dict[str, Any]


# ---------------------------------------------------------------------------------------------------- parameters


class Bounds(NamedTuple):
    kind: type
    low: float = -math.inf
    high: float = math.inf


POSITIVE = math.ulp(0.0)
NUMBERS = {
    "num_beams": Bounds(int, 1),
    "temperature": Bounds(float, 0),
    "top_p": Bounds(float, 0, 1),
    "top_k": Bounds(int, 0),
    "min_p": Bounds(float, 0, 1),
    "typical_p": Bounds(float, POSITIVE, 1),
    "top_h": Bounds(float, POSITIVE, 1),
    "epsilon_cutoff": Bounds(float, 0, 1),
    "eta_cutoff": Bounds(float, 0, 1),
    "repetition_penalty": Bounds(float, POSITIVE),
    "encoder_repetition_penalty": Bounds(float, POSITIVE),
    "no_repeat_ngram_size": Bounds(int, 0),
    "encoder_no_repeat_ngram_size": Bounds(int, 0),
    "length_penalty": Bounds(float),
    "guidance_scale": Bounds(float),
    "min_new_tokens": Bounds(int, 0),
    "max_new_tokens": Bounds(int, 1),
    "min_length": Bounds(int, 0),
    "max_length": Bounds(int, 2),
    "seed": Bounds(int, 0, 2**64 - 1),
}
SWITCHES = {"do_sample", "early_stopping", "renormalize_logits", "remove_invalid_values", "return_full_text"}
TRUTH = {"true": True, "1": True, "yes": True, "on": True, "false": False, "0": False, "no": False, "off": False}

# transformers' defaults. A setting always holds these when they are active, so none stays hidden.
LIBRARY: Setting = {
    "do_sample": False,
    "num_beams": 1,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 50,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "length_penalty": 1.0,
    "early_stopping": False,
    "min_new_tokens": 0,
    "max_new_tokens": 20,
}
# The value that switches a parameter off, where that is not None.
OFF: Setting = {
    **LIBRARY,
    "top_k": 0,
    "min_p": 0.0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
    "min_length": 0,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    "renormalize_logits": False,
    "remove_invalid_values": False,
}
SAMPLING_ONLY = {"temperature", "top_p", "top_k", "min_p", "typical_p", "top_h", "epsilon_cutoff", "eta_cutoff"}
BEAMS_ONLY = {"length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty"}
SAME_LENGTH = {"max_new_tokens": "max_length", "min_new_tokens": "min_length"}
# These decide what `generate` returns, not what it writes; the handler needs them as they are.
PLUMBING = {
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
    **dict.fromkeys(("output_scores", "output_logits", "output_attentions", "output_hidden_states"), False),
}
TOKEN_IDS = {"eos_token_id", "pad_token_id", "bos_token_id", "decoder_start_token_id"}
PARAMETERS = (
    {name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")}
    - {"transformers_version", *PLUMBING}
) | set(OFF)


def coerce(name: str, value: Any) -> Any:
    """A parameter's value in the type that `generate` wants. Strings are parsed, and None switches it off."""
    value = value.tolist() if hasattr(value, "tolist") else value  # numpy
    if value is None and name not in ("max_new_tokens", "max_length"):
        return OFF.get(name)
    if name in NUMBERS:
        return _number(name, value)
    if name in SWITCHES:
        word = str(value).strip().lower()
        if name == "early_stopping" and word == "never":
            return word
        if word not in TRUTH:
            raise ValueError(f"{name} must be true or false, got {value!r:.80}")
        return TRUTH[word]
    if name == "stop_strings":
        value = [value] if isinstance(value, str) else value
        if not isinstance(value, list | tuple) or not all(isinstance(text, str) and text for text in value):
            raise ValueError(f"stop_strings must be a list of non-empty strings, got {value!r:.80}")
    elif isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be plain data that a JSON config can hold, got {value!r:.80}") from None


def _number(name: str, value: Any) -> float:
    kind, low, high = NUMBERS[name]
    number = _as_number(value)
    if number is not None and low <= number <= high and (kind is float or number == int(number)):
        return kind(number)
    rule = "a whole number" if kind is int else "a number"
    rule += " above 0" if low == POSITIVE else f" of at least {low}" if low > -math.inf else ""
    rule += f" and at most {high}" if high < math.inf else ""
    raise ValueError(f"{name} must be {rule}, got {value!r:.80}")


def _as_number(value: Any) -> float | None:
    if isinstance(value, bool):
        return None
    try:
        number = int(value) if isinstance(value, str) and value.isdecimal() else value
        number = number if isinstance(number, int) else float(number)
        return number if math.isfinite(number) else None
    except (TypeError, ValueError, OverflowError):
        return None


def spell_out(changes: Mapping[str, Any], temperature_samples: bool = True) -> Setting:
    """Add what `changes` imply and do not name: a temperature samples, sampling has one beam, beams do not sample."""
    changes = dict(changes)
    if changes.get("temperature") == 0:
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


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Setting:
    """`changes` over `base`. A length in new tokens and a total length replace each other."""
    merged = {**base, **changes}
    for new, total in SAME_LENGTH.items():
        if new in changes:
            merged.pop(total, None)
        elif total in changes:
            merged.pop(new, None)
    return merged


def is_active(name: str, values: Mapping[str, Any]) -> bool:
    if name == "top_k" and values.get("penalty_alpha"):  # contrastive search
        return True
    return (values["do_sample"] or name not in SAMPLING_ONLY) and (values["num_beams"] > 1 or name not in BEAMS_ONLY)


def configured_parameters(generation_config: Any) -> Setting:
    """The parameters that a model's generation config sets."""
    values = generation_config.to_diff_dict()
    if values.get("cache_implementation") != "quantized":  # any other cache gives the same tokens
        values.pop("cache_implementation", None)
    names = PARAMETERS - TOKEN_IDS - {"use_cache"}
    try:
        return {name: coerce(name, value) for name, value in values.items() if name in names and value is not None}
    except ValueError as error:
        raise ValueError(f"in the model's generation_config.json, {error}; mend that file") from None


# ------------------------------------------------------------------------------------------------------- profile


class Frozen(dict):
    """A dict that cannot be changed."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a profile cannot be changed; make a new one with profile.replace(...)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple:
        return Frozen, (dict(self),)


FIELD = re.compile(r"\{\{|\}\}|\{([^\W\d][\w -]*)\}")
LIMITS = {
    "input_chars": 2_000_000,
    "request_chars": 8_000_000,
    "nesting": 32,
    "batch": 256,
    "num_beams": 64,
    "tokens": 16_384,
}
REPLY_VALUES = ("text", "think", "answer", "full_text", "new_tokens", "requested_new_tokens")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Profile:
    """How one handler serves a model. Plain data; docs/profiles.md explains each field."""

    # The prompt
    template: str = "{input}"
    system: str | None = None
    chat: bool | None = None  # None: if there is a chat template
    chat_template: str | None = None  # Jinja, in place of the tokenizer's
    add_special_tokens: bool = True  # to text that no chat template rendered
    strip_input: bool = False
    max_input_tokens: int | None = None  # None: the context less the new tokens
    context: int | None = None  # None: the model's
    shorten: str = "end"  # where a long input loses text: "end" or "middle"
    # Generating
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    locked: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    clamps: Mapping[str, Sequence[float | None]] = dataclasses.field(default_factory=dict)  # name: (low, high)
    use_generation_config: bool = True
    eos_token_id: int | Sequence[int] | str | None = None  # ids, "tokenizer", or None for the generation config's
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    stop: Sequence[str] = ()
    # The request
    accepts: Sequence[str] = ("text", "messages")
    top_level: Sequence[str] = ()  # "messages" and parameters that may stand beside `inputs`
    input_alias: str | None = None  # a key that is read when `inputs` is null or a dict
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    temperature_samples: bool = True  # False: a request's temperature also needs do_sample
    limits: Mapping[str, int] = dataclasses.field(default_factory=dict)  # laid over LIMITS
    # The reply
    reply: Mapping[str, str] = dataclasses.field(default_factory=lambda: {"generated_text": "text"})
    reply_in_list: bool = True
    batch_key: str | None = None  # holds the replies to a list of inputs
    strip_output: bool = False
    think_tags: Sequence[str] = ()  # (opening, closing)
    # Loading
    model: str | None = None  # the model that the profile was written for
    weights: str | None = None  # base weights, for a folder that has none of its own
    loader: str | None = None  # a transformers class; None: chosen from the model's config
    attention: str | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked_field(field, getattr(self, field.name)))
        for name in ("defaults", "locked"):
            values = getattr(self, name)
            _choose_from(name, values, PARAMETERS, "a parameter of generate")
            object.__setattr__(self, name, Frozen({key: coerce(key, value) for key, value in values.items()}))
        _choose_from("clamps", self.clamps, NUMBERS, "a numeric parameter")
        _choose_from("aliases", self.aliases.values(), PARAMETERS, "a parameter of generate")
        _choose_from("limits", self.limits, LIMITS)
        _choose_from("shorten", [self.shorten], ("end", "middle"))
        _choose_from("accepts", self.accepts, ("text", "messages"))
        _choose_from("reply", self.reply.values(), REPLY_VALUES)
        if isinstance(self.eos_token_id, str):
            _choose_from("eos_token_id", [self.eos_token_id], ("tokenizer",))
        if len(self.think_tags) not in (0, 2) or not all(
            isinstance(t, str) and t for t in (*self.think_tags, *self.stop)
        ):
            raise ValueError("think_tags takes an opening and a closing tag, and stop takes non-empty strings")
        if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in self.clamps.values()):
            raise ValueError(f"clamps takes a (low, high) pair for each parameter, got {dict(self.clamps)}")
        if not all(isinstance(limit, int) and limit > 0 for limit in self.limits.values()):
            raise ValueError(f"limits must be whole numbers above 0, got {dict(self.limits)}")
        if not self.fields:
            raise ValueError(f"template must say where the input goes, as in 'Summarize: {{input}}': {self.template!r}")
        if {"reference", "references"} & set(self.fields):
            raise ValueError("template names the reference, which would show the model its answer; remove it")

    def __hash__(self) -> int:
        return hash(json.dumps(self.to_dict(), sort_keys=True))

    def __repr__(self) -> str:
        plain = Profile()
        changed = (f"{name}={value!r}" for name, value in vars(self).items() if value != getattr(plain, name))
        return f"Profile({', '.join(changed)})"

    def replace(self, **changes: Any) -> "Profile":
        return Profile.from_dict({**vars(self), **changes})

    def to_dict(self) -> dict[str, Any]:
        return json.loads(json.dumps(vars(self)))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Profile":
        _choose_from("the profile", values, [field.name for field in dataclasses.fields(cls)], "a profile field")
        return cls(**values)

    @property
    def fields(self) -> list[str]:
        """The names that the template fills in."""
        return list(dict.fromkeys(name for name in FIELD.findall(self.template) if name))

    def check_limit(self, name: str, size: int) -> None:
        limit = self.limits.get(name, LIMITS[name])
        if size > limit:
            raise ValueError(
                f"{name} is {size:,}, over the limit of {limit:,}; to allow more, set limits={{{name!r}: ...}} "
                "in the profile"
            )


def _checked_field(field: dataclasses.Field, value: Any) -> Any:
    """The value as immutable data, if it has the field's type."""
    options = field.type.__args__ if isinstance(field.type, types.UnionType) else (field.type,)
    kinds = tuple(getattr(kind, "__origin__", kind) for kind in options)
    if isinstance(value, str) and str not in kinds and Sequence in kinds:
        value = [value]
    if not isinstance(value, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise ValueError(f"the profile's {field.name} must be {wanted.replace('NoneType', 'None')}, got {value!r:.80}")
    if isinstance(value, Mapping):
        return Frozen({key: tuple(item) if isinstance(item, list) else item for key, item in value.items()})
    return tuple(value) if isinstance(value, list) else value


def _choose_from(where: str, names: Any, known: Any, what: str | None = None) -> None:
    for name in names:
        if name not in known:
            what = what or f"one of {', '.join(known)}"
            raise ValueError(f"{where} names {name!r}, which is not {what}{suggestion(name, known)}")


def suggestion(name: Any, known: Any) -> str:
    close = difflib.get_close_matches(str(name).lower(), list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def read_config(path: str | os.PathLike) -> dict[str, Any]:
    """A handler config, from its file or its folder, with its profile as a `Profile`."""
    file = Path(path) / CONFIG_NAME if Path(path).is_dir() else Path(path)
    try:
        config = json.loads(file.read_bytes())
        version, profile = config["format_version"], config["profile"]
        if not isinstance(version, int) or version > FORMAT_VERSION:
            raise ValueError(f"it has format version {version!r}, and this code reads up to {FORMAT_VERSION}")
        return {"model": {}, **config, "profile": Profile.from_dict(profile)}
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"cannot use {file} as a handler config: {cause}. Mend it, export it again, or upgrade grugkit if it is "
            "newer."
        ) from None


# ------------------------------------------------------------------------------------------------------- loading

TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_HUB_TOKEN")
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
MODEL_MARKERS = ("config.json", "adapter_config.json", "tokenizer_config.json")


class Place(NamedTuple):
    """A folder, or a Hub repository at one commit."""

    name: str
    revision: str | None
    folder: Path  # where its files lie on this machine

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.revision, "token": hub_token()}


def hub_token() -> str | None:
    return next((os.environ[name] for name in TOKEN_VARIABLES if os.environ.get(name)), None)


def holds_model(folder: Path) -> bool:
    return any((folder / marker).is_file() for marker in MODEL_MARKERS)


def find_place(name: str, revision: str | None = None) -> Place:
    """Pin a model's name to its files, downloading no weights."""
    if Path(name).is_dir():
        if not holds_model(Path(name)):
            raise OSError(f"{name} holds no model: it has none of {', '.join(MODEL_MARKERS)}")
        return Place(str(Path(name).resolve()), None, Path(name).resolve())
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise FileNotFoundError(f"{name} is neither a folder nor a Hub id such as 'google/flan-t5-small'")
    for marker in MODEL_MARKERS:
        if file := _hub_file(name, marker, revision):
            return Place(name, file.parent.name, file.parent)
    raise OSError(f"{name} holds no model that can be reached: found none of {', '.join(MODEL_MARKERS)}")


def _hub_file(name: str, file: str, revision: str | None) -> Path | None:
    try:
        found = transformers.utils.cached_file(
            name, file, revision=revision, token=hub_token(), _raise_exceptions_for_missing_entries=False
        )
    except OSError as error:
        if "gated" not in str(error).lower():
            raise
        raise OSError(
            f"{name} is gated. Ask for access on its Hub page, then set {TOKEN_VARIABLES[0]} to a token of that "
            "account (on an endpoint: Settings, Environment variables)."
        ) from None
    return Path(found) if found else None


def find_weights(own: Place, profile: Profile, revision: str | None = None) -> tuple[Place, bool]:
    """Where the base weights are, and whether `own` holds an adapter to lay over them."""
    if adapter := _hub_file(own.name, "adapter_config.json", own.revision):
        trained_on = json.loads(adapter.read_bytes()).get("base_model_name_or_path")
        if not (profile.weights or trained_on):
            raise ValueError(f"the adapter in {own.name} names no base model; set `weights` in the profile")
        if profile.weights and trained_on and profile.weights != trained_on:
            log.warning(
                "The adapter was trained on %s; the profile's `weights` put it on %s.", trained_on, profile.weights
            )
        return find_place(profile.weights or trained_on, revision), True
    if profile.weights and not any(transformers.utils.has_file(own.name, file, **own.options) for file in WEIGHT_FILES):
        return find_place(profile.weights, revision), False
    return own, False


def choose_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def choose_dtype(device: str) -> torch.dtype:
    if device.startswith("cuda"):
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.float32


def choose_loader(config: Any, profile: Profile) -> Any:
    if profile.loader is None:
        if config.is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        text_only = any(name.endswith("ForCausalLM") for name in config.architectures or ())
        sees_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not text_only
        return transformers.AutoModelForImageTextToText if sees_images else transformers.AutoModelForCausalLM
    loader: Any = getattr(transformers, profile.loader, None)
    if hasattr(loader, "_model_mapping"):
        fits = type(config) in loader._model_mapping or profile.loader in getattr(config, "auto_map", {})
    else:
        fits = getattr(loader, "config_class", None) in (type(config), type(config.get_text_config()))
    if not fits:
        raise ValueError(
            f"the profile's loader, {profile.loader}, cannot load a {config.model_type} model in transformers "
            f"{transformers.__version__}; use profile.replace(loader=None) to choose one from the model's config"
        )
    return loader


class Checkpoint:
    """A model's files, pinned and checked against the profile. No weights are fetched until `load`."""

    def __init__(
        self,
        name: str,
        profile: Profile,
        revision: str | None = None,
        weights_revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.profile, self.trust = profile, {"trust_remote_code": trust_remote_code}
        self.own = own = find_place(name, revision)
        self.base, self.adapter = find_weights(own, profile, weights_revision)
        if self.adapter and importlib.util.find_spec("peft") is None:
            raise ImportError(f"{own.name} holds a PEFT adapter, which needs peft: pip install peft")
        self.config = transformers.AutoConfig.from_pretrained(self.base.name, **self.base.options, **self.trust)
        words = own if own == self.base or _hub_file(own.name, "tokenizer_config.json", own.revision) else self.base
        if IS_VERSION_4:
            _config_for_version_4(self.config)
        loader, extra = _tokenizer_for_version_4(words) if IS_VERSION_4 else (transformers.AutoTokenizer, {})
        self.tokenizer = loader.from_pretrained(words.name, **words.options, **self.trust, **extra)
        check_fit(profile, self.config, self.tokenizer)

    def load(self, device: str, dtype: torch.dtype) -> Any:
        options: dict[str, Any] = {"torch_dtype": dtype, "config": self.config} if IS_VERSION_4 else {"dtype": dtype}
        if self.profile.attention:
            options["attn_implementation"] = self.profile.attention
        if device != "cpu":
            options["device_map"] = "auto" if device == "cuda" else {"": device}
        loader = choose_loader(self.config, self.profile)
        model, report = loader.from_pretrained(
            self.base.name, output_loading_info=True, **options, **self.base.options, **self.trust
        )
        if missing := sorted(report["missing_keys"]):
            raise ValueError(
                f"{self.base.name} lacks {len(missing)} of the weights of {type(model).__name__}, such as "
                f"{missing[0]}, which would stay random; name the class that saved it as the profile's `loader`"
            )
        if self.adapter:
            import peft

            model = peft.PeftModel.from_pretrained(model, self.own.name, **self.own.options).merge_and_unload()
        return model.eval()

    def weight_files(self) -> list[Path]:
        folder = self.base.folder
        files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
        return files + sorted(self.own.folder.glob("adapter_model.*"))

    def digest(self) -> str:
        """Tells checkpoints apart wherever they lie, from 256 stretches of each weights file."""
        digest = hashlib.sha256()
        for file in self.weight_files():
            size = file.stat().st_size
            with file.open("rb") as stream:
                for start in range(0, size, max(size // 256, 16384)):
                    stream.seek(start)
                    digest.update(stream.read(16384))
        return digest.hexdigest()[:16]


def _config_for_version_4(config: Any) -> None:
    """transformers 5 saves some settings under names that 4 passes over, which would silently change the model."""
    rope = dict(vars(config).get("rope_parameters") or {})
    if "sliding_attention" in rope:
        config.rope_local_base_freq, rope = rope["sliding_attention"]["rope_theta"], dict(rope["full_attention"])
    if rope:
        config.rope_theta = rope.pop("rope_theta")
        if "partial_rotary_factor" in rope:
            config.partial_rotary_factor = rope.pop("partial_rotary_factor")
        config.rope_scaling = None if rope.get("rope_type", "default") == "default" else rope
    if hasattr(config, "scale_decoder_outputs"):  # T5
        config.tie_word_embeddings = config.scale_decoder_outputs


def _tokenizer_for_version_4(place: Place) -> tuple[Any, dict[str, Any]]:
    file = _hub_file(place.name, "tokenizer_config.json", place.revision)
    saved = json.loads(file.read_bytes()) if file else {}
    generic = saved.get("tokenizer_class") == "TokenizersBackend"
    extra: dict[str, Any] = {}
    if isinstance(saved.get("extra_special_tokens"), list):
        extra = {"extra_special_tokens": {}, "additional_special_tokens": saved["extra_special_tokens"]}
    return transformers.PreTrainedTokenizerFast if generic else transformers.AutoTokenizer, extra


def check_fit(profile: Profile, config: Any, tokenizer: Any) -> None:
    """Refuse a profile that was written for another model, naming every field to replace."""
    size = getattr(config.get_text_config(decoder=True), "vocab_size", len(tokenizer))
    faults = {}
    for name in ("eos_token_id", "pad_token_id", "bos_token_id"):
        for token in as_ids(getattr(profile, name)):
            special = tokenizer.added_tokens_decoder.keys() | set(tokenizer.all_special_ids)
            if not 0 <= token < size:
                faults[name] = f"{name} {token} is outside its vocabulary of {size:,}"
            elif profile.model and token < len(tokenizer) and token not in special:
                faults[name] = f"{name} {token} is its ordinary token {tokenizer.decode([token])!r}"
    if profile.chat and not (profile.chat_template or tokenizer.chat_template):
        faults["chat"] = "chat is on, but its tokenizer has no chat template"
    try:
        choose_loader(config, profile)
    except ValueError:
        faults["loader"] = f"{profile.loader} cannot load a {config.model_type} model"
    if faults:
        fix = ", ".join(f"{name}=None" for name in faults)
        raise ValueError(
            f"the profile does not fit this model: {'; '.join(faults.values())}. "
            f"Use profile.replace({fix}) to take the model's own."
        )


def as_ids(value: Any) -> list[int]:
    return [] if value is None or isinstance(value, str) else [value] if isinstance(value, int) else list(value)


# ------------------------------------------------------------------------------------------------------- prompts


class Prompt(NamedTuple):
    text: str
    ids: tuple[int, ...]
    shortened: bool = False


class Prompter:
    """Turns an input into token ids. An input is text, a list of messages, or a dict of messages or template fields."""

    def __init__(self, tokenizer: Any, profile: Profile) -> None:
        self.tokenizer, self.profile = tokenizer, profile
        self.can_chat = bool(profile.chat_template or tokenizer.chat_template)

    def __call__(self, given: Any, budget: float) -> Prompt:
        fields, messages, tools = self._parts(given)
        self.profile.check_limit("input_chars", measure([*fields.values(), *(m.get("content") for m in messages)])[0])
        prompt = self._render(fields, messages, tools)
        if len(prompt.ids) > budget:
            prompt = self._shorten(fields, messages, tools, budget)._replace(shortened=True)
        if not prompt.ids:
            raise ValueError("the input is empty, and the prompt adds nothing to it")
        return prompt

    def _parts(self, given: Any) -> tuple[dict[str, str], list[dict], Any]:
        if isinstance(given, str | list):
            given = {"input" if isinstance(given, str) else "messages": given}
        if not isinstance(given, Mapping):
            raise ValueError(f"an input must be text, a list of messages or a dict, got {given!r:.80}")
        messages = given.get("messages")
        if messages is not None:
            if not (messages and isinstance(messages, list) and all(map(_is_message, messages))):
                raise ValueError(f'messages must look like [{{"role": "user", "content": "Hi"}}], got {messages!r:.80}')
            if not self.can_chat:
                raise ValueError("messages need a chat template, and the tokenizer has none; set `chat_template`")
        tools = given.get("tools") or None
        if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise ValueError(f"tools must be a list of JSON schemas, got {tools!r:.80}")
        given = {"input": given.get("text"), **given}
        names = [name for name in self.profile.fields if not (messages and name == "input")]
        if missing := [name for name in names if given.get(name) is None]:
            raise ValueError(f"the template needs {', '.join(names)}, and the input has no {', '.join(missing)}")
        fields = {name: str(given[name]).strip() if self.profile.strip_input else str(given[name]) for name in names}
        return fields, [_as_text_message(message) for message in messages or ()], tools

    def _fill(self, fields: Mapping[str, str]) -> str:
        return FIELD.sub(lambda match: fields[match[1]] if match[1] else match[0][0], self.profile.template)

    def _render(self, fields: dict[str, str], messages: list[dict], tools: Any) -> Prompt:
        profile = self.profile
        if not messages and not (self.can_chat if profile.chat is None else profile.chat):
            text = "\n\n".join(filter(None, (profile.system, self._fill(fields))))
            return self._encode(text, profile.add_special_tokens)
        turns = [dict(message) for message in messages]
        if not turns:
            turns = [{"role": "user", "content": self._fill(fields)}]
        elif last := next((turn for turn in reversed(turns) if turn["role"] == "user"), None):
            last["content"] = self._fill({**fields, "input": last.get("content") or ""})
        if profile.system is not None and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": profile.system})
        text = self.tokenizer.apply_chat_template(
            turns, tools=tools, chat_template=profile.chat_template, add_generation_prompt=True, tokenize=False
        )
        return self._encode(text, add_special_tokens=False)

    def _encode(self, text: str, add_special_tokens: bool) -> Prompt:
        ids = self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        doubled = add_special_tokens and ids[:2] == [self.tokenizer.bos_token_id] * 2
        return Prompt(text, tuple(ids[1:] if doubled and text.startswith(self.tokenizer.bos_token) else ids))

    def _shorten(self, fields: dict[str, str], messages: list[dict], tools: Any, budget: float) -> Prompt:
        """Drop the oldest turns, then trim the longest texts. The template is never touched."""
        starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if len(starts) > 1:
            system = [message for message in messages[: starts[0]] if message["role"] == "system"]

            def fits(start: int) -> bool:
                return len(self._render(fields, system + messages[start:], tools).ids) <= budget

            messages = system + messages[starts[min(bisect.bisect_left(starts, True, key=fits), len(starts) - 1)] :]

        def trimmed(chars: int) -> Prompt:
            turns = [{**m, "content": self._trim(m["content"], chars)} if m.get("content") else m for m in messages]
            return self._render({name: self._trim(text, chars) for name, text in fields.items()}, turns, tools)

        longest = max(len(text or "") for text in (*fields.values(), *(m.get("content") for m in messages)))
        chars = bisect.bisect_left(range(longest + 1), True, key=lambda chars: len(trimmed(chars).ids) > budget) - 1
        if chars < 1:
            raise ValueError(
                f"the prompt may have {budget} tokens, which leaves no room for the input beside the template; "
                "lower max_new_tokens or shorten the template"
            )
        return trimmed(chars)

    def _trim(self, text: str, chars: int) -> str:
        if len(text) <= chars or self.profile.shorten == "end":
            return text[:chars]
        return text[: chars // 2] + text[len(text) - (chars + 1) // 2 :]


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str | list) or bool(message.get("tool_calls")))
    )


def _as_text_message(message: dict) -> dict:
    parts = message.get("content")
    if not isinstance(parts, list):
        return message
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise ValueError("a message's content must be text; images and other media are not served")
    return {**message, "content": "".join(part["text"] for part in parts)}


def measure(data: Any, stop_at_depth: float = math.inf) -> tuple[int, int]:
    """The size of JSON data in characters, and how deeply it nests."""
    size, depth, level = 0, 0, [data]
    while level and depth <= stop_at_depth:
        size += sum(len(item) if isinstance(item, str) else 1 for item in level)
        nests = [
            [*item, *item.values()] if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        ]
        depth += bool(nests)
        level = [item for nest in nests for item in nest]
    return size, depth


# ---------------------------------------------------------------------------------------------------- generating


class Job(NamedTuple):
    """One call of `generate`."""

    prompt: Prompt
    keywords: Setting
    seed: int | None = None


@functools.lru_cache(maxsize=8)
def _stop_criteria(tokenizer: Any, strings: tuple[str, ...]) -> Any:
    """None if the tokenizer cannot write any of them. Cached, because building it reads the whole vocabulary."""
    try:
        return transformers.StopStringCriteria(tokenizer, list(strings)) if strings else None
    except ValueError:
        log.warning("This tokenizer cannot write the stop strings %s, so they never stop it.", list(strings))
        return None


def stop_criteria(job: Job, tokenizer: Any) -> Any:
    return _stop_criteria(tokenizer, tuple(job.keywords.get("stop_strings") or ()))


@contextlib.contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seed one generation, and leave later ones as random as they were."""
    count = {"cpu": 0, "cuda": torch.cuda.device_count()}.get(device.type, 1)
    kind = {"device_type": device.type} if count else {}
    with torch.random.fork_rng(range(count), enabled=seed is not None, **kind):
        if seed is not None:
            torch.manual_seed(seed)
        yield


def run_generate(model: Any, tokenizer: Any, job: Job) -> tuple[int, ...]:
    """The new tokens of one unbatched `generate` call."""
    ids = torch.tensor([job.prompt.ids], device=model.device)
    keywords: Setting = {**job.keywords, "stop_strings": None}
    if criteria := stop_criteria(job, tokenizer):
        keywords["stopping_criteria"] = transformers.StoppingCriteriaList([criteria])
    if keywords.get("token_healing"):
        keywords["tokenizer"] = tokenizer
    with seeded(job.seed, model.device), torch.no_grad():
        output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **keywords)
    return tuple(output[0, 1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist())


class Resolver:
    """Completes settings from the profile's defaults, the model's generation config and transformers' defaults."""

    def __init__(self, profile: Profile, configured: Setting, seq2seq: bool, baseline: Setting | None = None) -> None:
        self.profile, self.configured, self.seq2seq, self.baseline = profile, configured, seq2seq, baseline or {}
        self.defaults: Setting = {}  # dormant ones too, such as top_p under greedy decoding
        self.origins: dict[str, str] = {}
        layers = {
            "transformers": LIBRARY,
            "generation config": spell_out(configured, False) if profile.use_generation_config else {},
            "profile": spell_out(profile.defaults, profile.temperature_samples),
            "baseline": self.baseline,
            "locked": profile.locked,
        }
        for origin, layer in layers.items():
            layer = self._in_new_tokens(layer)
            self.defaults = overlay(self.defaults, layer)
            self.origins.update(dict.fromkeys(layer, origin))

    def _in_new_tokens(self, values: Mapping[str, Any]) -> Setting:
        """An encoder-decoder's total lengths are new tokens plus the start token."""
        values = dict(values)
        for new, total in SAME_LENGTH.items():
            if self.seq2seq and total in values:
                values.setdefault(new, max(values.pop(total) - 1, 0))
        return values

    def setting(self, changes: Mapping[str, Any]) -> Setting:
        """Every active parameter, resolved, for changes that are already spelt out."""
        values = overlay(overlay(self.defaults, self._in_new_tokens(changes)), self.profile.locked)
        self.profile.check_limit("num_beams", values["num_beams"])
        always = LIBRARY.keys() | self.defaults.keys() | self.configured.keys()
        return {
            name: values[name]
            for name in (*(name for name in LIBRARY if name in values), *sorted(values.keys() - LIBRARY.keys()))
            if is_active(name, values) and (name in always or values[name] != OFF.get(name))
        }


class Server:
    """A loaded model under a profile: from a request to jobs, and from their tokens to the reply."""

    def __init__(self, model: Any, tokenizer: Any, profile: Profile) -> None:
        check_fit(profile.replace(loader=None), model.config, tokenizer)
        self.model, self.tokenizer, self.profile = model, tokenizer, profile
        self.prompter = Prompter(tokenizer, profile)
        self.seq2seq = bool(model.config.is_encoder_decoder)
        positions = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        self.context = min(profile.context or math.inf, positions or math.inf)
        self.resolver = Resolver(profile, configured_parameters(model.generation_config), self.seq2seq)
        self.token_ids = self._token_ids()

    def _token_ids(self) -> Setting:
        profile, tokenizer, config = self.profile, self.tokenizer, self.model.generation_config
        eos = as_ids(profile.eos_token_id)
        if profile.eos_token_id is None and profile.use_generation_config:
            eos = as_ids(config.eos_token_id)
        eos = eos or as_ids(tokenizer.eos_token_id)
        pads = as_ids(profile.pad_token_id) + as_ids(tokenizer.pad_token_id) + eos
        bos = {} if profile.bos_token_id is None else {"bos_token_id": profile.bos_token_id}
        return {"eos_token_id": eos or None, "pad_token_id": pads[0] if pads else None, **bos}

    def prompt_budget(self, setting: Setting) -> float:
        limit, new = self.profile.max_input_tokens, setting.get("max_new_tokens", 1)
        if self.seq2seq:
            return min(limit or math.inf, self.context)
        if limit:
            return min(limit, self.context - 1)
        return self.context - new if new < self.context else self.context // 2

    def job(self, prompt: Prompt, setting: Setting, seed: int | None = None) -> Job:
        # `generate` fills gaps from the model's generation config, so whatever the setting lacks is switched off.
        off = {**OFF, **LIBRARY, "min_p": None, "min_length": None}
        keywords: Setting = {name: off.get(name) for name in self.resolver.configured}
        keywords.update(
            {name: value for name, value in PLUMBING.items() if getattr(self.model.generation_config, name)}
        )
        keywords.update({**self.token_ids, **setting})
        for name in setting.keys() & {*TOKEN_IDS, "forced_bos_token_id", "forced_eos_token_id"}:
            self._check_ids(name, setting[name])
        start = 1 if self.seq2seq else len(prompt.ids)
        for new, total in SAME_LENGTH.items():
            if total in setting:
                keywords.update({new: max(setting[total] - start, 0), total: None})
        if keywords["max_new_tokens"] < 1:
            raise ValueError(f"the prompt's {start} tokens fill max_length={setting['max_length']}; set max_new_tokens")
        if self.context == math.inf:  # nothing else bounds this model's time and memory
            self.profile.check_limit("tokens", max(len(prompt.ids), keywords["max_new_tokens"]))
        keywords["max_new_tokens"] = min(keywords["max_new_tokens"], self.context - start)
        if self.profile.stop:
            keywords["stop_strings"] = [*self.profile.stop, *(setting.get("stop_strings") or ())]
        return Job(prompt, keywords, seed if setting["do_sample"] else None)

    def _check_ids(self, name: str, value: Any) -> None:
        """On a GPU, an index out of range would break the device for every later request."""
        size = self.model.config.get_text_config(decoder=True).vocab_size
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(token) is int and 0 <= token < size for token in ids):
            raise ValueError(f"{name} must hold token ids from 0 to {size - 1}, got {value!r:.80}")

    def read(self, job: Job, tokens: Sequence[int]) -> dict[str, Any]:
        """Everything that a reply can say about one generation. `answer` is the text that is scored."""
        profile = self.profile
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        for stop in profile.stop:
            text = text.partition(stop)[0]
        full_text = job.prompt.text + text
        if profile.strip_output:
            text, full_text = text.strip(), full_text.strip()
        think, answer, unfinished = "", text, False
        if profile.think_tags:
            opening, closing = profile.think_tags
            think, closed, answer = text.partition(closing)
            unfinished = not closed and (opening in text or job.prompt.text.rstrip().endswith(opening))
            if not closed and not unfinished:
                think, answer = "", text
            think, answer = (half.replace(opening, "").strip() for half in (think, answer))
        values = {"text": text, "think": think, "answer": answer, "full_text": full_text}
        return {**values, "new_tokens": len(tokens), "think_cut_off": unfinished}

    def complete(self, given: Any, changes: Mapping[str, Any], seed: int | None = None) -> dict[str, Any]:
        setting = self.resolver.setting(spell_out(changes, self.profile.temperature_samples))
        job = self.job(self.prompter(given, self.prompt_budget(setting)), setting, seed)
        if job.prompt.shortened:
            log.warning("The input was shortened to fit a prompt of %d tokens.", len(job.prompt.ids))
        return self.read(job, run_generate(self.model, self.tokenizer, job))

    def __call__(self, data: Any) -> Any:
        """Answer one request. The inputs of a list run one by one, so that each gets the text it would get alone."""
        profile, request = self.profile, parse_request(data, self.profile)
        asked = self.resolver.defaults.get("max_new_tokens") if request.new_tokens is None else request.new_tokens
        replies = []
        for given in request.inputs:
            values = self.complete(given, request.changes, request.seed)
            values["requested_new_tokens"] = asked
            replies.append({k: values[v] for k, v in profile.reply.items() if v != "full_text" or request.full_text})
        if request.is_batch and profile.batch_key:
            return {profile.batch_key: replies}
        return replies if request.is_batch or profile.reply_in_list else replies[0]


# ------------------------------------------------------------------------------------------------------ requests


class Request(NamedTuple):
    inputs: list[Any]
    is_batch: bool
    changes: Setting
    seed: int | None
    full_text: bool
    new_tokens: int | None  # as asked for, before any clamp


def parse_request(data: Any, profile: Profile) -> Request:
    size, depth = measure(data, stop_at_depth=profile.limits.get("nesting", LIMITS["nesting"]))
    profile.check_limit("nesting", depth)
    profile.check_limit("request_chars", size)
    if not isinstance(data, dict):
        raise ValueError(f"a request must be a JSON object such as {valid_request(profile)}")
    inner = data["inputs"] if isinstance(data.get("inputs"), dict) else {}
    beside = {key: value for source in (data, inner) for key, value in source.items() if value is not None}
    inputs, is_batch = _parse_inputs(data.get("inputs"), beside, profile)
    given = {} if data.get("parameters") is None else data["parameters"]
    if not isinstance(given, dict):
        raise ValueError(f'parameters must be an object such as {{"max_new_tokens": 64}}, got {given!r:.80}')
    raw = {}
    for source in ({name: beside.get(name) for name in profile.top_level if name != "messages"}, given):
        for name in sorted(source, key=lambda name: name in profile.aliases):  # an alias beats its target
            if source[name] is not None:
                raw[profile.aliases.get(name, name)] = source[name]
    changes = _parse_parameters(raw, profile)
    asked = _as_number(raw["max_new_tokens"]) if "max_new_tokens" in changes else None
    seed, full_text = changes.pop("seed", None), changes.pop("return_full_text", False)
    return Request(inputs, is_batch, changes, seed, full_text, None if asked is None else int(asked))


def _parse_inputs(given: Any, beside: dict[str, Any], profile: Profile) -> tuple[list[Any], bool]:
    aliased = profile.input_alias in beside and (given is None or isinstance(given, dict))
    if aliased:
        given = beside[str(profile.input_alias)]
    elif "messages" in profile.top_level and "messages" in beside and not _is_chat(given):
        given = {"messages": beside["messages"], "tools": beside.get("tools")}
    is_list = isinstance(given, list) and not _is_chat(given)
    inputs = given if is_list else [given]
    profile.check_limit("batch", len(inputs))
    for item in inputs or [None]:
        if item is None or ("messages" if _is_chat(item) else "text") not in profile.accepts:
            wanted = " or ".join(profile.accepts)
            raise ValueError(f"the request needs {wanted} as its inputs, as in {valid_request(profile)}")
    return inputs, is_list or aliased


def _is_chat(given: Any) -> bool:
    if isinstance(given, list):
        return any(isinstance(item, dict) and "role" in item for item in given)
    return isinstance(given, dict) and given.get("messages") is not None


def valid_request(profile: Profile) -> str:
    if "text" not in profile.accepts:
        return json.dumps({"inputs": {"messages": [{"role": "user", "content": "Hello"}]}})
    return json.dumps({"inputs": "Hello" if profile.fields == ["input"] else dict.fromkeys(profile.fields, "...")})


def _parse_parameters(raw: Mapping[str, Any], profile: Profile) -> Setting:
    known = PARAMETERS | {"seed"} | ({"return_full_text"} if "full_text" in profile.reply.values() else set())
    changes = {}
    for name, value in raw.items():
        if name not in known or is_locked(name, profile):
            log.warning("Ignored the %s parameter %.80r.", "locked" if name in known else "unknown", name)
            continue
        if name in profile.clamps and (number := _as_number(value)) is not None:
            value = clamp(number, *profile.clamps[name])
        changes[name] = coerce(name, value)
    return changes


def is_locked(name: str, profile: Profile) -> bool:
    return name in profile.locked or (name in TOKEN_IDS and getattr(profile, name, None) is not None)


def clamp(value: float, low: float | None, high: float | None) -> float:
    return low if low is not None and value < low else high if high is not None and value > high else value


# ------------------------------------------------------------------------------------------------------ endpoint


class EndpointHandler:
    """What the endpoint builds and calls. It serves the model in `path`, or else the one that the config names."""

    def __init__(self, path: str = "") -> None:
        folder = Path(path or Path(__file__).parent)
        config = read_config(folder / CONFIG_NAME)
        profile, tuned = config["profile"], config["model"]
        here = holds_model(folder)
        if not here and not tuned.get("name"):
            raise ValueError(f"{folder} holds no model, and {CONFIG_NAME} names none; put these files beside the model")
        checkpoint = Checkpoint(
            str(folder) if here else tuned["name"],
            profile,
            tuned.get("revision"),
            tuned.get("weights_revision"),
            tuned.get("trust_remote_code") is True,
        )
        device = choose_device()
        dtype = getattr(torch, tuned["dtype"]) if tuned.get("device") == device else choose_dtype(device)
        if tuned.get("dtype") and dtype != getattr(torch, tuned["dtype"]):
            log.warning("Tuned in %s on %s, serving in %s on %s.", tuned["dtype"], tuned["device"], dtype, device)
        self.model, self.tokenizer = checkpoint.load(device, dtype), checkpoint.tokenizer
        if tuned.get("digest") not in (None, checkpoint.digest()):
            log.warning("These defaults were tuned on %s, and this is another model. Tune again.", tuned.get("name"))
        self.server = Server(self.model, self.tokenizer, profile)

    def __call__(self, data: dict[str, Any]) -> Any:
        return self.server(data)
