"""Keeping an answer valid under a JSON schema. llguidance says which tokens do."""

import dataclasses
import functools
import json
from typing import Any

import torch

from ..handler import Job

# With a choice of white space, a model could write it without end.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def constraint_for(tokenizer: Any, job: Job, eos: tuple[int, ...]) -> "JsonAnswer":
    return json_answer(tokenizer, json.dumps(job.setting["json_schema"]), eos)


@dataclasses.dataclass(frozen=True)
class JsonAnswer:
    """A constraint that allows the tokens which keep a text valid, and an end token once it is complete."""

    schema: str
    eos: tuple[int, ...]
    matcher: Any = dataclasses.field(repr=False)
    mask: torch.Tensor = dataclasses.field(repr=False)

    @classmethod
    def at(cls, schema: str, eos: tuple[int, ...], matcher: Any) -> "JsonAnswer":
        mask = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8).bool()
        if matcher.is_error():
            cause = matcher.get_error().splitlines()[0]
            raise ValueError(f"llguidance cannot follow this json_schema: {cause:.300}. Correct or simplify it.")
        mask[list(eos)] = matcher.is_accepting()
        return cls(schema, eos, matcher, mask)

    def allowed(self) -> torch.Tensor:
        return self.mask

    def takes(self, token: int) -> bool:
        return token < len(self.mask) and bool(self.mask[token])

    def after(self, token: int) -> "JsonAnswer | None":
        if token in self.eos or not self.takes(token):  # the latter is padding, or a beam that is ruled out
            return None
        matcher = self.matcher.deep_copy()
        matcher.consume_token(token)
        return JsonAnswer.at(self.schema, self.eos, matcher)


@functools.lru_cache(maxsize=16)
def json_answer(tokenizer: Any, schema: str, eos: tuple[int, ...]) -> JsonAnswer:
    """The constraint at the start of an answer. `schema` is JSON text."""
    vocabulary = llguidance_vocabulary(tokenizer, eos)
    from llguidance import LLMatcher

    grammar = LLMatcher.grammar_from_json_schema(schema, overrides=SPACING)  # type: ignore[arg-type]
    return JsonAnswer.at(schema, eos, LLMatcher(vocabulary, grammar, log_level=0))


@functools.lru_cache(maxsize=4)
def llguidance_vocabulary(tokenizer: Any, eos: tuple[int, ...]) -> Any:
    try:
        import llguidance.hf
    except ModuleNotFoundError:
        raise ImportError("json_schema needs llguidance: pip install llguidance, or grugkit's [json] extra") from None
    if not eos:
        raise ValueError("json_schema needs a token that ends a reply; set eos_token_id in the profile")
    try:
        return llguidance.hf.from_tokenizer(tokenizer, eos_token=list(eos))
    except ValueError as error:
        raise ValueError(
            f"json_schema needs a tokenizer that can write every byte, as T5's cannot, and llguidance refuses this one "
            f"({error!s:.100}). Leave the schema out, or take another model."
        ) from None
