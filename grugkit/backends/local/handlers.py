"""The handler around a model that is loaded already."""

from typing import Any

from ...profiles.parameters import LIBRARY, OFF, PLUMBING
from ...profiles.profile import Profile
from ...profiles.resolver import Resolver, configured_parameters
from ...serving import handler
from ...serving.handler import Config, EndpointHandler, Prompt, Setting
from ...serving.handler_features.speedups import LOOKUP, Speedups
from ..prompts import pool_for
from .metadata import model_metadata, token_ids, tokenizer_metadata

# What cancels a value of the model's generation config. A parameter that is not named here takes None.
NEUTRAL = {**OFF, **LIBRARY, "min_p": None, "min_length": None, LOOKUP: None}


def resolver_for(model: Any, profile: Profile) -> Resolver:
    return Resolver(profile, configured_parameters(model.generation_config), bool(model.config.is_encoder_decoder))


def config_for(model: Any, tokenizer: Any, profile: Profile, is_measured: bool = False) -> Config:
    """The handler's config for a loaded model. The model is shared, so each call cancels its generation config."""
    resolver = resolver_for(model, profile)
    fields = profile.with_usual_reply().to_dict() | {"defaults": resolver.defaults}
    cancelling = {name: NEUTRAL.get(name) for name in resolver.configured}
    cancelling |= {name: value for name, value in PLUMBING.items() if getattr(model.generation_config, name)}
    return Config(
        fields,
        model_metadata(model, tokenizer, fields)
        | {"generation_config": cancelling | token_ids(model, tokenizer, fields)},
        tokenizer_metadata(tokenizer, fields) | {"takes_tools": True},
        pool_for(profile, is_measured),
    )


def build_prompt(tokenizer: Any, config: Config, given: Any, setting: Setting) -> Prompt:
    """Build a prompt as the handler does. Its errors also say what the profile's owner can do."""
    try:
        return handler.build_prompt(tokenizer, config, given, setting)
    except ValueError as error:
        message = str(error)
    if message.endswith("send less input"):
        message += ", or set shorten='end' in the profile"
    elif message.startswith("the chat template cannot render") and config.profile.get("system") is not None:
        message += ". If it takes no system turn, use profile.replace(system=None, template='Be brief. {input}')"
    raise ValueError(message)


class LoadedHandler(EndpointHandler):
    """The handler with every feature, around a model in memory."""

    def __init__(self, model: Any, tokenizer: Any, profile: Profile, speedups: bool = True) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.config = config_for(model, tokenizer, profile)
        self.speedups = Speedups(model, tokenizer, self.config) if speedups else None
