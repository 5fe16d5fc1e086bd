"""Finding a model's files, checking them against the profile, and loading them."""

import copy
import hashlib
import importlib.util
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
import transformers

from .parameters import log
from .precision import QUANTIZE_BITS, bits_as_loaded, import_bitsandbytes, quantization_config, size_of
from .profile import Profile

IS_VERSION_4 = transformers.__version__.startswith("4.")
TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_HUB_TOKEN")
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
CANNOT_BE_MERGED = ("ADAPTION_PROMPT", "POLY", "XLORA")  # nor can adapters with virtual tokens
ROOM_TO_WORK = 1.25  # times the weights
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
    for name in TOKEN_VARIABLES:
        if os.environ.get(name):
            return os.environ[name]
    return None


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
    """transformers takes a Hub that does not answer for a file that is not there, and then loads another model."""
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
            raise OSError(
                f"{name} is gated. Ask for access on its Hub page, then set {TOKEN_VARIABLES[0]} to a token of that "
                "account (on an endpoint: Settings, Environment variables)."
            ) from None
        wrong_name = huggingface_hub.errors.RepositoryNotFoundError | huggingface_hub.errors.RevisionNotFoundError
        if isinstance(error.__cause__, wrong_name):
            raise
    if make_sure and _has_file(name, file, revision):
        raise OSError(f"{name} has {file}, and the Hub did not send it; try again later")
    return None


def find_weights(own: Place, profile: Profile, revision: str | None = None) -> tuple[Place, bool]:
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
        if not (profile.weights or trained_on):
            raise ValueError(f"the adapter in {own.name} names no base model; set `weights` in the profile")
        if profile.weights and trained_on and profile.weights != trained_on:
            log.warning(
                "The adapter was trained on %s; the profile's `weights` put it on %s.", trained_on, profile.weights
            )
        return find_place(profile.weights or trained_on, revision), True
    if profile.weights and not any(_has_file(own.name, file, own.revision) for file in WEIGHT_FILES):
        return find_place(profile.weights, revision), False
    return own, False


def choose_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available():
        return "mps"
    return "cpu"


def choose_loader(config: Any, profile: Profile) -> Any:
    if profile.loader is None:
        if config.is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        text_only = any(name.endswith("ForCausalLM") for name in config.architectures or ())
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not text_only:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM
    loader: Any = getattr(transformers, profile.loader, None)
    if hasattr(loader, "_model_mapping"):  # an Auto class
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
        self.profile = profile
        self.trust = {"trust_remote_code": trust_remote_code}
        self.own = find_place(name, revision)
        self.base, self.adapter = find_weights(self.own, profile, weights_revision)
        if self.adapter and importlib.util.find_spec("peft") is None:
            raise ImportError(f"{self.own.name} holds a PEFT adapter, which needs peft: pip install peft")
        self.config = transformers.AutoConfig.from_pretrained(self.base.name, **self.base.options, **self.trust)
        if IS_VERSION_4:
            self.config.update(config_for_version_4(self.config))
        self.saved_quantization = getattr(self.config, "quantization_config", None)
        if profile.quantize and self.saved_quantization:
            raise ValueError(f"{self.base.name} is quantised already, so leave quantize out, or load its original")
        may_import = self.adapter or self.saved_quantization  # peft and transformers do, if it is installed
        if profile.quantize or (may_import and importlib.util.find_spec("bitsandbytes")):
            import_bitsandbytes()
        self.tokenizer_place = self.base
        if self.own != self.base and _hub_file(self.own.name, "tokenizer_config.json", self.own.revision):
            self.tokenizer_place = self.own
        self.tokenizer = self._load_tokenizer(self.tokenizer_place)
        check_fit(profile, self.config, self.tokenizer)

    def _load_tokenizer(self, place: Place) -> Any:
        loader = "AutoTokenizer"
        options: dict[str, Any] = {}
        if IS_VERSION_4:
            loader, options = tokenizer_for_version_4(place)
        tokenizer = getattr(transformers, loader).from_pretrained(place.name, **place.options, **self.trust, **options)
        if not tokenizer.chat_template:  # a model that sees images may keep it with its processor
            has_processor = self.config.get_text_config() is not self.config and not self.config.is_encoder_decoder
            file = _hub_file(place.name, "chat_template.json", place.revision, make_sure=has_processor)
            if file:
                tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
        return tokenizer

    @property
    def is_quantised(self) -> bool:
        return bool(self.profile.quantize or self.saved_quantization)

    def skeleton(self) -> Any:
        """The model without its weights, built from its config alone."""
        config = copy.deepcopy(self.config)
        loader = choose_loader(config, self.profile)
        with torch.device("meta"):
            if hasattr(loader, "from_config"):
                return loader.from_config(config, **self.trust)
            if not isinstance(config, loader.config_class):
                config = config.get_text_config()
            return loader(config)

    def size(self, dtype: torch.dtype, device: str = "cpu", quantize: str | None = None) -> int | None:
        """The bytes that the weights take once they are loaded. None if that cannot be told beforehand."""
        quantize = quantize or self.profile.quantize
        bits: float | None = 8 * dtype.itemsize
        linear_only = True
        if quantize:
            bits = QUANTIZE_BITS[quantize]
        elif self.saved_quantization:
            bits = bits_as_loaded(self.saved_quantization, device, dtype)
            linear_only = self.saved_quantization.get("quant_method", "bitsandbytes") == "bitsandbytes"
        if bits is None:
            return None
        return size_of(self.skeleton(), dtype, bits, linear_only)

    def _device_map(self, device: str, dtype: torch.dtype) -> Any:
        """Prefer one GPU that holds the whole model: split over several, its layers only take turns."""
        if device != "cuda":
            return {"": device}
        if torch.cuda.device_count() > 1:
            for gpu in range(torch.cuda.device_count()):
                free, _ = torch.cuda.mem_get_info(gpu)
                size = self.size(dtype, f"cuda:{gpu}")
                if size and free >= ROOM_TO_WORK * size:
                    return {"": gpu}
        return "auto"

    def load(self, device: str, dtype: torch.dtype) -> Any:
        options: dict[str, Any] = {"dtype": dtype}
        if IS_VERSION_4:
            options = {"torch_dtype": dtype, "config": self.config}
        if self.profile.attention:
            options["attn_implementation"] = self.profile.attention
        if self.profile.quantize:
            options["quantization_config"] = quantization_config(self.profile.quantize, dtype)
        if device != "cpu" or self.is_quantised:  # which would go to a GPU by itself
            options["device_map"] = self._device_map(device, dtype)
        loader = choose_loader(self.config, self.profile)
        model, report = loader.from_pretrained(
            self.base.name, output_loading_info=True, **options, **self.base.options, **self.trust
        )
        missing = sorted(report["missing_keys"])
        if missing:
            raise ValueError(
                f"{self.base.name} lacks {len(missing)} of the weights of {type(model).__name__}, such as "
                f"{missing[0]}, which would stay random; name the class that saved it as the profile's `loader`"
            )
        if self.adapter:
            model = with_adapter(model, self.own.name, self.is_quantised, **self.own.options)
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


def with_adapter(model: Any, name: str, is_quantised: bool, **options: Any) -> Any:
    """The model with a PEFT adapter applied."""
    import peft

    embeddings = model.get_input_embeddings()
    place = next(path for path, module in model.named_modules() if module is embeddings).rpartition(".")[2]
    for key, tensor in peft.load_peft_weights(name, device="cpu", **options).items():
        is_saved = key.endswith((f".{place}.weight", f".{place}.base_layer.weight", ".lm_head.weight"))
        if is_saved and len(tensor) != embeddings.num_embeddings:  # it was trained with added tokens
            known = embeddings.num_embeddings
            embeddings = model.resize_token_embeddings(len(tensor), mean_resizing=False)
            for layer in (embeddings, model.get_output_embeddings()):  # rows that it lacks would otherwise be random
                layer.weight.data[known:] = layer.weight.data[:known].mean(0)
    adapted = peft.PeftModel.from_pretrained(model, name, **options)
    if is_quantised:  # merging would round the adapter into these weights
        return adapted.get_base_model()
    return adapted.merge_and_unload()


def config_for_version_4(config: Any) -> dict[str, Any]:
    """The settings that transformers 5 saves under new names, under the names that 4 reads."""
    changes = {}
    rope = dict(vars(config).get("rope_parameters") or {})
    if "sliding_attention" in rope:
        changes["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = dict(rope["full_attention"])
    if rope:
        changes["rope_theta"] = rope.pop("rope_theta")
        if "partial_rotary_factor" in rope:
            changes["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
        changes["rope_scaling"] = None
        if rope.get("rope_type", "default") != "default":
            changes["rope_scaling"] = rope
    if hasattr(config, "scale_decoder_outputs"):  # T5
        changes["tie_word_embeddings"] = config.scale_decoder_outputs
    return changes


def tokenizer_for_version_4(place: Place) -> tuple[str, dict[str, Any]]:
    """The class and the options with which transformers 4 reads a tokenizer that 5 may have saved."""
    saved = {}
    file = _hub_file(place.name, "tokenizer_config.json", place.revision)
    if file:
        saved = json.loads(file.read_bytes())
    options: dict[str, Any] = {}
    if isinstance(saved.get("extra_special_tokens"), list):
        options = {"extra_special_tokens": {}, "additional_special_tokens": saved["extra_special_tokens"]}
    if saved.get("tokenizer_class") == "TokenizersBackend":
        return "PreTrainedTokenizerFast", options
    return "AutoTokenizer", options


def check_fit(profile: Profile, config: Any, tokenizer: Any) -> None:
    """Refuse a profile that was written for another model, naming every field to replace."""
    size = getattr(config.get_text_config(decoder=True), "vocab_size", 0)
    size = max(size, len(tokenizer))  # an adapter may add tokens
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
    """One token id or several, as a list."""
    if value is None or isinstance(value, str):
        return []
    if isinstance(value, int):
        return [value]
    return list(value)
