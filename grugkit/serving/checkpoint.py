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
from .profile import Profile

IS_VERSION_4 = transformers.__version__.startswith("4.")
TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_HUB_TOKEN")
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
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
        if getattr(getattr(error, "response", None), "status_code", None) == 404:  # a mirror's, without the Hub's code
            return False
        raise OSError(
            f"the Hub did not say whether {name} has {file}: {error!s:.300}. Try again later, or set HF_HUB_OFFLINE=1 "
            "to go by the files on this machine."
        ) from None


def _hub_file(name: str, file: str, revision: str | None, make_sure: bool = True) -> Path | None:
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
    if not found and make_sure and _has_file(name, file, revision):
        raise OSError(f"{name} has {file}, and the Hub did not send it; try again later")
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
    if profile.weights and not any(_has_file(own.name, file, own.revision) for file in WEIGHT_FILES):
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
        if not self.tokenizer.chat_template:  # a model that sees images may keep it with its processor
            has_processor = self.config.get_text_config() is not self.config and not self.config.is_encoder_decoder
            if file := _hub_file(words.name, "chat_template.json", words.revision, make_sure=has_processor):
                self.tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
        check_fit(profile, self.config, self.tokenizer)

    def skeleton(self) -> Any:
        """The model without its weights, built from its config alone."""
        config = copy.deepcopy(self.config)
        loader = choose_loader(config, self.profile)
        with torch.device("meta"):
            if hasattr(loader, "from_config"):
                return loader.from_config(config, **self.trust)
            return loader(config if isinstance(config, loader.config_class) else config.get_text_config())

    def size(self, dtype: torch.dtype) -> int:
        model = self.skeleton()
        return sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers())) * dtype.itemsize

    def _cards(self, dtype: torch.dtype) -> Any:
        """The first card that holds the model with room to work, or else all: cards in a row only take turns."""
        if torch.cuda.device_count() < 2:
            return "auto"
        need = ROOM_TO_WORK * self.size(dtype)
        return next(
            ({"": n} for n in range(torch.cuda.device_count()) if torch.cuda.mem_get_info(n)[0] >= need), "auto"
        )

    def load(self, device: str, dtype: torch.dtype) -> Any:
        options: dict[str, Any] = {"torch_dtype": dtype, "config": self.config} if IS_VERSION_4 else {"dtype": dtype}
        if self.profile.attention:
            options["attn_implementation"] = self.profile.attention
        if device != "cpu":
            options["device_map"] = self._cards(dtype) if device == "cuda" else {"": device}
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

            model = peft.PeftModel.from_pretrained(model, self.own.name, **self.own.options)
            # Merging would round the adapter into quantised weights.
            model = (
                model.get_base_model()
                if getattr(self.config, "quantization_config", None)
                else model.merge_and_unload()
            )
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
