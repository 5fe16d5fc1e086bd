"""The handler around a model that is loaded already."""

from typing import Any

from ...profiles.profile import Profile
from ...profiles.resolver import Resolver, configured_parameters
from ...serving import ALL_PARTS, FullHandler
from ...serving.facts import model_facts, request_facts, token_ids
from ...serving.parameters import LIBRARY, OFF, PLUMBING
from ...serving.parts.prompt_lookup import LOOKUP

# What cancels a value of the model's generation config. A parameter that is not named here takes None.
NEUTRAL = {**OFF, **LIBRARY, "min_p": None, "min_length": None, LOOKUP: None}


def resolver_for(model: Any, profile: Profile) -> Resolver:
    return Resolver(profile, configured_parameters(model.generation_config), bool(model.config.is_encoder_decoder))


def handler_for(model: Any, tokenizer: Any, profile: Profile) -> FullHandler:
    """An export replaces its model's generation config. This model is shared, so each call cancels that config."""
    resolver = resolver_for(model, profile)
    fields = profile.with_usual_reply().for_handler() | {"defaults": resolver.defaults}
    keywords = {name: NEUTRAL.get(name) for name in resolver.configured}
    keywords |= {name: value for name, value in PLUMBING.items() if getattr(model.generation_config, name)}
    keywords |= token_ids(model, tokenizer, fields)
    facts = model_facts(model, tokenizer, fields) | request_facts(fields, ALL_PARTS) | {"keywords": keywords}
    return FullHandler(model, tokenizer, fields, facts)
