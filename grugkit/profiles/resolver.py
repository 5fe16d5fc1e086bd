"""Complete settings, from a profile's defaults, the model's generation config and transformers' defaults."""

from collections.abc import Mapping
from typing import Any

from ..serving.handler import Setting, resolve_setting
from ..serving.handler_features.lengths import SAME_LENGTH, overlay
from ..serving.handler_features.penalties import PENALTIES
from ..serving.handler_features.rare_parameters import TOKEN_IDS
from .parameters import AROUND_GENERATE, LIBRARY, OFF, PARAMETERS, is_active
from .profile import Profile
from .values import coerce, with_implied_values


class Resolver:
    """Lays the sources of defaults over each other, and completes a setting from them."""

    def __init__(self, profile: Profile, configured: Setting, seq2seq: bool, baseline: Setting | None = None) -> None:
        self.profile = profile
        self.configured = configured  # by the model's generation config
        self.seq2seq = seq2seq
        self.baseline = baseline or {}
        self.defaults: Setting = {}  # inactive ones too, such as top_p under greedy decoding
        self.origins: dict[str, str] = {}  # the layer that each default comes from
        layers = {"transformers": LIBRARY}
        if profile.use_generation_config:
            layers["generation config"] = with_implied_values(configured, temperature_samples=False)
        layers["profile"] = with_implied_values(profile.defaults, profile.temperature_samples)
        if profile.choices:
            layers["profile"].setdefault("choices", list(profile.choices))
        layers["baseline"] = self.baseline
        layers["locked"] = dict(profile.locked)
        for origin, layer in layers.items():
            layer = self._in_new_tokens(layer)
            self.defaults = overlay(self.defaults, layer)
            self.origins.update(dict.fromkeys(layer, origin))

    def _in_new_tokens(self, values: Mapping[str, Any]) -> Setting:
        """Convert an encoder-decoder's `max_length` and `min_length`, which count the start token, to new tokens."""
        values = dict(values)
        for new, total in SAME_LENGTH.items():
            if self.seq2seq and total in values:
                values.setdefault(new, max(values.pop(total) - 1, 0))
        return values

    def setting(self, changes: Mapping[str, Any]) -> Setting:
        """Every active parameter with its value. `changes` must have been through `with_implied_values`."""
        served = {"defaults": self.defaults, "locked": self.profile.locked, "temperature_samples": False}
        values = resolve_setting(served, self._in_new_tokens(changes))
        self.profile.check_limit("num_beams", values["num_beams"])
        self.profile.check_budget(values)
        if is_active("select", values):
            self.profile.check_limit("candidates", values["candidates"])
            values.setdefault("select", OFF["select"])
        always_stated = {*LIBRARY, *self.defaults, *self.configured, "select"}
        names = [name for name in LIBRARY if name in values]
        names += sorted(values.keys() - LIBRARY.keys())
        setting = {}
        for name in names:
            if is_active(name, values) and (name in always_stated or values[name] != OFF.get(name)):
                setting[name] = values[name]
        return setting


def configured_parameters(generation_config: Any) -> Setting:
    """The parameters that a model's generation config sets."""
    values = generation_config.to_diff_dict()
    if values.get("cache_implementation") != "quantized":  # any other cache gives the same tokens
        values.pop("cache_implementation", None)
    names = PARAMETERS - TOKEN_IDS - {"use_cache", *PENALTIES, *AROUND_GENERATE}  # some files hold those for servers
    try:
        return {name: coerce(name, value) for name, value in values.items() if name in names and value is not None}
    except ValueError as error:
        raise ValueError(f"in the model's generation_config.json, {error}; fix that file") from None
