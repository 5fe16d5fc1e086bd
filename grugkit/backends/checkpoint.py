"""Finding a model's files, and checking them against the profile."""

import copy
import functools
import importlib.util
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
import transformers

from ..profiles.parameters import as_ids
from ..serving.handler import from_pretrained, log, weights_digest
from ..serving.handler_features.base_weights import GATED, hub_token

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
CANNOT_BE_MERGED = ("ADAPTION_PROMPT", "POLY", "XLORA")  # nor can adapters with virtual tokens
MISTRAL_MODELS = ("mistral", "ministral", "mixtral", "pixtral", "voxtral")  # how their model types begin
MODEL_MARKERS = ("config.json", "adapter_config.json", "tokenizer_config.json")


class Place(NamedTuple):
    """A folder, or a Hub repository at one commit."""

    name: str
    revision: str | None
    folder: Path  # where its files lie on this machine

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.revision, "token": hub_token()}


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
        file = _hub_file(name, marker, revision)
        if file:
            return Place(name, file.parent.name, file.parent)  # the cache names a snapshot's folder by its commit
    raise OSError(f"{name} holds no model that can be reached: found none of {', '.join(MODEL_MARKERS)}")


def _has_file(name: str, file: str, revision: str | None) -> bool:
    """Whether the model has this file. Unlike transformers, it raises an error if the Hub does not answer."""
    if Path(name).is_dir():
        return (Path(name) / file).is_file()
    cached = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
    if cached is not None or huggingface_hub.constants.HF_HUB_OFFLINE:
        return isinstance(cached, str)
    try:
        return huggingface_hub.file_exists(name, file, revision=revision, token=hub_token())
    except Exception as error:  # its kinds differ by version
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None) == 404:  # a mirror's 404 lacks the Hub's own error code
            return False
        raise OSError(
            f"the Hub did not say whether {name} has {file}: {error!s:.300}. Try again later, or set HF_HUB_OFFLINE=1 "
            "to go by the files on this machine."
        ) from None


def _hub_file(name: str, file: str, revision: str | None, make_sure: bool = True) -> Path | None:
    if Path(name).is_dir():
        path = Path(name) / file
        return path if path.is_file() else None
    try:
        return Path(transformers.utils.cached_file(name, file, revision=revision, token=hub_token()))
    except OSError as error:
        if "gated repo" in str(error):
            raise OSError(GATED.format(name)) from None
        wrong_name = huggingface_hub.errors.RepositoryNotFoundError | huggingface_hub.errors.RevisionNotFoundError
        if isinstance(error.__cause__, wrong_name):
            raise
    if make_sure and _has_file(name, file, revision):
        raise OSError(f"{name} has {file}, and the Hub did not send it; try again later")
    return None


def find_weights(own: Place, weights: str | None, revision: str | None = None) -> tuple[Place, bool]:
    """Where the base weights are, and whether `own` holds an adapter for them."""
    adapter = _hub_file(own.name, "adapter_config.json", own.revision)
    if adapter:
        config = json.loads(adapter.read_bytes())
        if config.get("num_virtual_tokens") or config.get("peft_type") in CANNOT_BE_MERGED:
            raise ValueError(
                f"{own.name} holds a {config['peft_type']} adapter, which cannot be merged into its model's weights "
                "as LoRA can. Load it with peft in a handler.py of your own, and use gk.load_handler."
            )
        trained_on = config.get("base_model_name_or_path")
        if not (weights or trained_on):
            raise ValueError(f"the adapter in {own.name} names no base model; set `weights` in the profile")
        if weights and trained_on and weights != trained_on:
            log.warning("The adapter was trained on %s; the profile's `weights` put it on %s.", trained_on, weights)
        return find_place(weights or trained_on, revision), True
    if weights and not any(_has_file(own.name, file, own.revision) for file in WEIGHT_FILES):
        return find_place(weights, revision), False
    return own, False


def choose_loader(config: Any, name: str | None) -> Any:
    if name is None:
        if config.is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        text_only = any(name.endswith("ForCausalLM") for name in config.architectures or ())
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not text_only:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM
    loader: Any = getattr(transformers, name, None)
    if hasattr(loader, "_model_mapping"):  # an Auto class
        fits = type(config) in loader._model_mapping or name in getattr(config, "auto_map", {})
    else:
        fits = getattr(loader, "config_class", None) in (type(config), type(config.get_text_config()))
    if not fits:
        raise ValueError(
            f"the profile's loader, {name}, cannot load a {config.model_type} model in transformers "
            f"{transformers.__version__}; use profile.replace(loader=None) to choose one from the model's config"
        )
    return loader


class Checkpoint:
    """A model's files, pinned and checked against the profile. No weights are fetched."""

    def __init__(
        self,
        name: str,
        profile: dict[str, Any],
        revision: str | None = None,
        weights_revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.profile = profile
        self.trust = {"trust_remote_code": trust_remote_code}
        self.own = find_place(name, revision)
        self.base, self.adapter = find_weights(self.own, profile.get("weights"), weights_revision)
        if self.adapter and importlib.util.find_spec("peft") is None:
            raise ImportError(f"{self.own.name} holds a PEFT adapter, which needs peft: pip install peft")
        self.config = transformers.AutoConfig.from_pretrained(self.base.name, **self.base.options, **self.trust)
        self.saved_quantization = getattr(self.config, "quantization_config", None)
        if profile.get("quantize") and self.saved_quantization:
            raise ValueError(f"{self.base.name} is quantised already, so leave quantize out, or load its original")
        self.is_quantised = bool(profile.get("quantize") or self.saved_quantization)
        self.tokenizer_place = self.base
        if self.own != self.base and _hub_file(self.own.name, "tokenizer_config.json", self.own.revision):
            self.tokenizer_place = self.own
        self.tokenizer = self._load_tokenizer(self.tokenizer_place)
        check_fit(profile, self.config, self.tokenizer)
        self.loader = choose_loader(self.config, profile.get("loader"))

    def _load_tokenizer(self, place: Place) -> Any:
        entry = {"class": "AutoTokenizer", "options": self._tokenizer_options(place)}
        tokenizer = from_pretrained(entry, place.name, **place.options, **self.trust)
        if not tokenizer.chat_template:  # a model that sees images may keep it with its processor
            has_processor = self.config.get_text_config() is not self.config and not self.config.is_encoder_decoder
            file = _hub_file(place.name, "chat_template.json", place.revision, make_sure=has_processor)
            if file:
                tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
        return tokenizer

    def _tokenizer_options(self, place: Place) -> dict[str, Any]:
        """Keep transformers from using mistral-common's tokenizer, which has no chat template.

        Naming this option, at any value, is the one way to refuse that in every version.
        """
        if not self.config.model_type.startswith(MISTRAL_MODELS):
            return {}
        return {"fix_mistral_regex": _tokenizer_config(place).get("fix_mistral_regex")}

    def skeleton(self) -> Any:
        """The model without its weights, built from its configs alone."""
        config = copy.deepcopy(self.config)
        with torch.device("meta"):
            if hasattr(self.loader, "from_config"):
                model = self.loader.from_config(config, **self.trust)
            else:
                model = self.loader(
                    config if isinstance(config, self.loader.config_class) else config.get_text_config()
                )
        read = functools.partial(transformers.GenerationConfig.from_pretrained, self.base.name, **self.base.options)
        try:
            model.generation_config = read()
        except OSError:  # as a real load does: older models keep their defaults in config.json
            model.generation_config = read(config_file_name="config.json", _from_model_config=True)
        return model

    def loading(self) -> dict[str, Any]:
        """The `model` and the `tokenizer` of a handler config, as far as they say how to load these files."""
        tokenizer_class, renamed = tokenizer_for_version_4(self.tokenizer_place)
        options = self._tokenizer_options(self.tokenizer_place)
        if self.tokenizer.chat_template and not self.tokenizer.init_kwargs.get("chat_template"):  # its processor's
            options["chat_template"] = self.tokenizer.chat_template
        if skips_clean_up(self.tokenizer):
            options["clean_up_tokenization_spaces"] = False
        tokenizer = self._entry(self.tokenizer_place, tokenizer_class, options, renamed)

        saved = json.loads((self.base.folder / "config.json").read_bytes())
        model = self._entry(self.base, self.loader.__name__, {}, config_for_version_4(saved))
        pattern = "adapter_model.*" if self.adapter else _weights_pattern(self.own.folder)
        files = sorted(self.own.folder.glob(pattern))
        markers = ["adapter_config.json"] if self.adapter else MODEL_MARKERS
        marker = next(name for name in markers if (self.own.folder / name).is_file())
        model |= {
            "adapter": self.adapter,
            "quantized": self.is_quantised,
            "marker": marker if marker != "config.json" else None,
            "weight_files": pattern if pattern != "model*.safetensors" else None,
            "digest": weights_digest(files) if files else None,
        }
        return {"model": _stated(model), "tokenizer": _stated(tokenizer)}

    def _entry(self, place: Place, name: str, options: dict[str, Any], in_version_4: dict[str, Any]) -> dict[str, Any]:
        return {
            "revision": self.own.revision,
            "class": name,
            "base": {"name": place.name, "revision": place.revision} if place != self.own else None,
            "options": _stated(self.trust) | options,
            "options_in_transformers_4": in_version_4,
        }

    def weight_files(self) -> list[Path]:
        files = sorted(self.base.folder.glob(_weights_pattern(self.base.folder)))
        return files + sorted(self.own.folder.glob("adapter_model.*"))

    def digest(self) -> str:
        return weights_digest(self.weight_files())


def _stated(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}


def _weights_pattern(folder: Path) -> str:
    if any(folder.glob("pytorch_model*.bin")) and not any(folder.glob("model*.safetensors")):
        return "pytorch_model*.bin"
    return "model*.safetensors"


def config_for_version_4(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that transformers 5 saves under new names, under the names that 4 reads."""
    changes = {}
    rope = dict(config.get("rope_parameters") or {})
    if "sliding_attention" in rope:
        changes["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = dict(rope["full_attention"])
    if "rope_theta" in rope:
        changes["rope_theta"] = rope.pop("rope_theta")
        if "partial_rotary_factor" in rope:
            changes["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
        if rope.get("rope_type", "default") != "default":
            changes["rope_scaling"] = rope
    if "scale_decoder_outputs" in config:  # T5
        changes["tie_word_embeddings"] = config["scale_decoder_outputs"]
    return changes


def _tokenizer_config(place: Place) -> dict[str, Any]:
    file = _hub_file(place.name, "tokenizer_config.json", place.revision)
    return json.loads(file.read_bytes()) if file else {}


def tokenizer_for_version_4(place: Place) -> tuple[str, dict[str, Any]]:
    """The class and the options with which transformers 4 reads a tokenizer that 5 may have saved."""
    saved = _tokenizer_config(place)
    options: dict[str, Any] = {}
    if isinstance(saved.get("extra_special_tokens"), list):
        options = {"extra_special_tokens": {}, "additional_special_tokens": saved["extra_special_tokens"]}
    if saved.get("tokenizer_class") == "TokenizersBackend":
        return "PreTrainedTokenizerFast", options
    return "AutoTokenizer", options


def skips_clean_up(tokenizer: Any) -> bool:
    """Whether the tokenizer asks to drop the space in "a ." and does not. For BPE, only transformers 4 does."""
    if not tokenizer.clean_up_tokenization_spaces:
        return False
    return " ." in tokenizer.decode(tokenizer.encode("a .", add_special_tokens=False))


def check_fit(profile: dict[str, Any], config: Any, tokenizer: Any) -> None:
    """Refuse a profile that was written for another model, naming every field to replace."""
    size = getattr(config.get_text_config(decoder=True), "vocab_size", 0)
    size = max(size, len(tokenizer))  # an adapter may add tokens
    faults = {}
    for name in ("eos_token_id", "pad_token_id", "bos_token_id"):
        for token in as_ids(profile.get(name)):
            special = tokenizer.added_tokens_decoder.keys() | set(tokenizer.all_special_ids)
            if not 0 <= token < size:
                faults[name] = f"{name} {token} is outside its vocabulary of {size:,}"
            elif profile.get("model") and token < len(tokenizer) and token not in special:
                faults[name] = f"{name} {token} is its ordinary token {tokenizer.decode([token])!r}"
    if profile.get("chat") and not (profile.get("chat_template") or tokenizer.chat_template):
        faults["chat"] = "chat is on, but its tokenizer has no chat template"
    try:
        choose_loader(config, profile.get("loader"))
    except ValueError:
        faults["loader"] = f"{profile['loader']} cannot load a {config.model_type} model"
    if faults:
        fix = ", ".join(f"{name}=None" for name in faults)
        raise ValueError(
            f"the profile does not fit this model: {'; '.join(faults.values())}. "
            f"Use profile.replace({fix}) to take the model's own."
        )
