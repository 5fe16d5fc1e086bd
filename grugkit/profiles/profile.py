"""How one handler serves a model, as plain data."""

import dataclasses
import inspect
import json
import types
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import transformers

from ..common.messages import suggestion
from ..serving.handler import template_fields
from ..serving.handler_features.bm25 import FewShotIndex
from ..serving.handler_features.reasoning import THINKING_MESSAGE
from .parameters import LIMITS, NUMBERS, PARAMETERS
from .values import coerce, coerce_change

LOADING_FIELDS = ("weights", "loader", "attention", "quantize")  # these take effect only when a model is loaded


class Frozen(dict):
    """A dict that cannot be changed."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("a profile cannot be changed; make a new one with profile.replace(...)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple:
        return Frozen, (dict(self),)


REPLY_VALUES = ("text", "think", "answer", "full_text", "new_tokens", "requested_new_tokens", "confidence")
USUAL_THINK_TAGS = ("<think>", "</think>")
PLAIN_REPLY = {"generated_text": "text"}
REASONING_REPLY = {"generated_text": "answer", "think": "think"}
# Arguments of `apply_chat_template` itself, which a chat template never sees as options.
NOT_CHAT_OPTIONS = {"messages", *inspect.signature(transformers.PreTrainedTokenizerBase.apply_chat_template).parameters}
NOT_CHAT_OPTIONS -= {"documents"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Profile:
    """How one handler serves a model: its prompt, its default parameters, its requests and its replies.

    Most uses need only a few of the fields:

        Profile(template="Summarize: {input}", system="Be brief.", defaults={"max_new_tokens": 60})

    A profile cannot be changed; `replace` gives a changed copy. docs/profiles.md explains every field.
    """

    # The prompt
    template: str = "{input}"
    system: str | None = None
    shots: Sequence[Mapping[str, Any]] = ()  # few-shot examples: the template's fields and a "reference"
    nearest_shots: int = 0  # how many rows of the pool to look up for each input, as further shots
    pool: Sequence[Mapping[str, Any]] = ()  # rows like those of `shots`. Without any, a sweep takes its tuning examples
    chat: bool | None = None  # None: if there is a chat template
    chat_template: str | None = None  # Jinja, in place of the tokenizer's
    chat_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # variables for the chat template
    add_special_tokens: bool = True  # to text that no chat template rendered
    strip_input: bool = False
    max_input_tokens: int | None = None  # None: the context less the new tokens
    context: int | None = None  # None: the model's
    shorten: str | None = None  # where a long input loses text: "end" or "middle". None refuses it
    # Generating
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    locked: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    clamps: Mapping[str, Sequence[float | None]] = dataclasses.field(default_factory=dict)  # name: (low, high)
    use_generation_config: bool = True
    eos_token_id: int | Sequence[int] | str | None = None  # ids, "tokenizer", or None for the generation config's
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    stop: Sequence[str] = ()
    choices: Sequence[str] = ()  # the reply is exactly one of these
    # The request
    accepts: Sequence[str] = ("text", "messages")
    top_level: Sequence[str] = ()  # "messages" and parameters that may stand beside `inputs`
    input_alias: str | None = None  # a key that is read when `inputs` is null or a dict
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    temperature_samples: bool = True  # False: a request's temperature also needs do_sample
    limits: Mapping[str, int] = dataclasses.field(default_factory=dict)  # these replace the values in LIMITS
    # The reply
    reply: Mapping[str, str] = dataclasses.field(default_factory=dict)  # empty: PLAIN_REPLY or REASONING_REPLY
    reply_in_list: bool = True
    batch_key: str | None = None  # holds the replies to a list of inputs
    strip_output: bool = False
    think_tags: Sequence[str] = ()  # (opening, closing). Without any, `gk.load` and `gk.connect` detect them
    thinking_message: str = THINKING_MESSAGE  # written before the closing tag, when a thinking_budget is spent
    # Loading
    model: str | None = None  # the model that the profile was written for
    weights: str | None = None  # base weights, for a folder that has none of its own
    loader: str | None = None  # a transformers class; None: chosen from the model's config
    attention: str | None = None
    quantize: str | None = None  # "4bit" or "8bit", by bitsandbytes

    def __post_init__(self) -> None:
        def store(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)  # the class is frozen

        for field in dataclasses.fields(self):
            store(field.name, _checked_field(field, getattr(self, field.name)))
        for name, convert in (("defaults", coerce_change), ("locked", coerce)):
            values = getattr(self, name)
            _check_names(name, values, PARAMETERS, "a parameter of generate")
            store(name, Frozen({key: convert(key, value) for key, value in values.items()}))
        self._validate()
        store("chat_options", Frozen(coerce("chat_options", self.chat_options)))
        store("shots", tuple(_checked_shot(shot, self.fields) for shot in self.shots))
        store("choices", tuple(coerce("choices", self.choices) or ()))
        if self.pool and not isinstance(self.pool, FewShotIndex):
            store("pool", FewShotIndex(_checked_shot(row, self.fields) for row in self.pool))

    def _validate(self) -> None:
        _check_names("clamps", self.clamps, NUMBERS, "a numeric parameter")
        _check_names("aliases", self.aliases.values(), PARAMETERS, "a parameter of generate")
        _check_names("limits", self.limits, LIMITS)
        if isinstance(self.nearest_shots, bool) or self.nearest_shots < 0:
            raise ValueError(f"nearest_shots must be a number of examples, 0 or more, got {self.nearest_shots!r}")
        if self.shorten is not None:
            _check_names("shorten", [self.shorten], ("end", "middle"))
        _check_names("accepts", self.accepts, ("text", "messages"))
        _check_names("reply", self.reply.values(), REPLY_VALUES)
        if self.quantize is not None:
            _check_names("quantize", [self.quantize], ("4bit", "8bit"))
        if isinstance(self.eos_token_id, str):
            _check_names("eos_token_id", [self.eos_token_id], ("tokenizer",))
        are_texts = all(isinstance(text, str) and text for text in (*self.think_tags, *self.stop))
        if len(self.think_tags) not in (0, 2) or not are_texts:
            raise ValueError("think_tags takes an opening and a closing tag, and stop takes non-empty strings")
        has_own_message = self.thinking_message != THINKING_MESSAGE
        if has_own_message and self.think_tags and self.think_tags[1] in self.thinking_message:
            raise ValueError("thinking_message must not hold the closing tag, which is written after it")
        if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in self.clamps.values()):
            raise ValueError(f"clamps takes a (low, high) pair for each parameter, got {dict(self.clamps)}")
        if not all(isinstance(limit, int) and limit > 0 for limit in self.limits.values()):
            raise ValueError(f"limits must be whole numbers above 0, got {dict(self.limits)}")
        if not self.fields:
            raise ValueError(f"template must say where the input goes, as in 'Summarize: {{input}}': {self.template!r}")
        if {"reference", "references"} & set(self.fields):
            raise ValueError("template names the reference, which would show the model its answer; remove it")
        reserved = sorted(NOT_CHAT_OPTIONS & self.chat_options.keys())
        if reserved:
            raise ValueError(f"chat_options holds variables for the chat template, and cannot set {reserved[0]!r}")

    def __hash__(self) -> int:
        return hash(json.dumps(self.to_dict(), sort_keys=True))

    def __repr__(self) -> str:
        changed = (f"{name}={getattr(self, name)!r}" for name in self.to_dict())
        return f"Profile({', '.join(changed)})"

    def replace(self, **changes: Any) -> "Profile":
        """A copy with these fields changed."""
        return Profile.from_dict({**vars(self), **changes})

    def to_dict(self) -> dict[str, Any]:
        """The fields that are not at their default, as JSON data. The pool, which may be large, is kept apart."""
        changed = {name: value for name, value in vars(self).items() if value != getattr(DEFAULT, name)}
        changed.pop("pool", None)
        return json.loads(json.dumps(changed))

    def with_usual_reply(self) -> "Profile":
        """This profile, with the answer and the reasoning as separate reply fields if it reasons and has no `reply`."""
        if self.think_tags and not self.reply:
            return self.replace(reply=REASONING_REPLY)
        return self

    def for_handler(self) -> dict[str, Any]:
        """As `to_dict`, with any pool."""
        return self.to_dict() | ({"pool": self.pool} if self.pool else {})

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Profile":
        """The inverse of `to_dict`. An unknown field is refused."""
        _check_names("the profile", values, [field.name for field in dataclasses.fields(cls)], "a profile field")
        return cls(**values)

    @property
    def fields(self) -> list[str]:
        """The names that the template fills in."""
        return template_fields({"template": self.template})

    def check_budget(self, values: Mapping[str, Any]) -> None:
        if values.get("thinking_budget") is not None and not self.think_tags:
            raise ValueError(
                "thinking_budget needs the tags of the reasoning, and this model shows none; load it with gk.load or "
                "gk.connect, under a profile with think_tags=('<think>', '</think>') or the like"
            )

    def check_limit(self, name: str, size: int) -> None:
        limit = self.limits.get(name, LIMITS[name])
        if size > limit:
            raise ValueError(f"{name} is {size:,}, over the limit of {limit:,}; the profile's limits can raise it")


def _checked_field(field: dataclasses.Field, value: Any) -> Any:
    """The value as immutable data, if it has the field's type."""
    options: Any = [field.type]
    if isinstance(field.type, types.UnionType):
        options = field.type.__args__
    kinds = tuple(getattr(option, "__origin__", option) for option in options)  # Sequence[str] gives Sequence
    if isinstance(value, str) and str not in kinds and Sequence in kinds:
        value = [value]
    if field.name in ("shots", "pool") and hasattr(value, "to_dict"):  # a table of examples
        value = value.to_dict("records")
    if not isinstance(value, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise ValueError(f"the profile's {field.name} must be {wanted.replace('NoneType', 'None')}, got {value!r:.80}")
    if isinstance(value, Mapping):
        return Frozen({key: _list_as_tuple(item) for key, item in value.items()})
    return _list_as_tuple(value)


def _list_as_tuple(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(value)
    return value


def _checked_shot(shot: Any, fields: list[str]) -> Frozen:
    """A few-shot example, with its answer as one text under "reference"."""
    form = f"a few-shot example is a dict of {', '.join(fields)} and reference"
    if not isinstance(shot, Mapping):
        raise ValueError(f"shots must be a list of examples; {form}, got {shot!r:.80}")
    shot = coerce("shots", shot)
    answer = None
    for name in ("reference", "references", "output"):
        if name in shot:
            answer = shot.pop(name)
            break
    if isinstance(answer, list) and answer:
        answer = answer[0]
    shot["reference"] = None
    if type(answer) in (str, int, float):
        shot["reference"] = str(answer)
    for name in (*fields, "reference"):
        if shot.get(name) is None:
            raise ValueError(f"{form}, and one of the shots has no {name}: {shot!r:.80}")
    return Frozen(shot)


def _check_names(where: str, names: Any, known: Any, what: str | None = None) -> None:
    for name in names:
        if name not in known:
            what = what or f"one of {', '.join(known)}"
            raise ValueError(f"{where} names {name!r}, which is not {what}{suggestion(name, known)}")


DEFAULT = Profile()
