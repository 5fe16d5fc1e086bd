"""The handler: `core.py`, and the `parts/` that extend it. A sweep runs these modules, and an export copies them.

So they import only each other, the standard library, torch, and transformers (4.51 or later) with its huggingface_hub
and regex. A schema also needs llguidance, an adapter peft, and quantising bitsandbytes.
"""

from typing import Any

from .parts.adapter import Adapter
from .parts.base_weights import BaseWeights
from .parts.batches import Batches
from .parts.budget import Budget
from .parts.candidates import Candidates
from .parts.chat import Chat
from .parts.choices import Choices
from .parts.clamps import Clamps
from .parts.discovery import Discovery
from .parts.half_precision import HalfPrecision
from .parts.lengths import Lengths
from .parts.leniency import Leniency
from .parts.nearest_shots import NearestShots
from .parts.number_vote import NumberVote
from .parts.opening import Opening
from .parts.penalties import Penalties
from .parts.prompt_lookup import PromptLookup
from .parts.quantize import Quantize
from .parts.rare_parameters import RareParameters
from .parts.reasoning import Reasoning
from .parts.reply_forms import ReplyForms
from .parts.request_forms import RequestForms
from .parts.schema import Schema
from .parts.shortening import Shortening
from .parts.shots import Shots
from .parts.stops import Stops
from .parts.stripping import Stripping
from .parts.tools import Tools


class FullHandler(
    Batches,
    PromptLookup,
    Opening,
    Discovery,
    ReplyForms,
    Leniency,
    RequestForms,
    Clamps,
    RareParameters,
    Lengths,
    NumberVote,
    Candidates,
    Choices,
    Schema,
    Budget,
    Penalties,
    Reasoning,
    Stops,
    Shortening,
    NearestShots,
    Shots,
    Tools,
    Chat,
    Stripping,
    HalfPrecision,
    Adapter,
    Quantize,
    BaseWeights,
):
    """The core with every part, around a model that is loaded already. A part's steps run before those below it."""

    def __new__(cls, *arguments: Any) -> "FullHandler":
        return object.__new__(cls)

    def __init__(self, model: Any, tokenizer: Any, profile: dict[str, Any], facts: dict[str, Any]) -> None:
        self.profile = profile
        self.facts = facts
        self.model = model
        self.tokenizer = tokenizer


ALL_PARTS: tuple[Any, ...] = FullHandler.__bases__[::-1]  # in the order of an export
