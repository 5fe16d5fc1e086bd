"""Keeping an answer valid under a JSON schema. llguidance says which tokens do."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..handler import Job
from .constraints import Mask, allows

# With a choice of white space, a model could write it without end.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def constraint_for(tokenizer: Any, job: Job, eos: tuple[int, ...]) -> "JsonAnswer":
    return json_answer(tokenizer, json.dumps(job.setting["json_schema"]), eos)


class JsonAnswer:
    """A constraint that allows the tokens which keep a text valid, and an end token once it is complete."""

    def __init__(self, matcher: Any, eos: tuple[int, ...], vocab_size: int) -> None:
        self.matcher = matcher
        self.eos = eos
        self.vocab_size = vocab_size
        self.computed: Any = None  # its mask

    @property
    def mask(self) -> Mask:
        if self.computed is None:
            compute_masks([self])
        return self.computed

    def allowed(self) -> Mask:
        return self.mask

    def takes(self, token: int) -> bool:
        return allows(self.mask, token)

    def after(self, token: int) -> "JsonAnswer | None":
        if token in self.eos or not self.takes(token):  # the latter is padding, or a beam that is ruled out
            return None
        matcher = self.matcher.deep_copy()
        matcher.consume_token(token)
        return JsonAnswer(matcher, self.eos, self.vocab_size)


def compute_masks(constraints: Sequence[Any]) -> None:
    """Compute the missing masks of the JSON constraints among these, on all cores."""
    answers = list({each for each in constraints if isinstance(each, JsonAnswer) and each.computed is None})
    if not answers:
        return
    from llguidance.numpy import fill_next_token_bitmask_par

    words = np.empty((len(answers), (answers[0].vocab_size + 31) // 32), np.int32)
    fill_next_token_bitmask_par(executor(), [(answer.matcher, row) for row, answer in enumerate(answers)], words)
    for answer, mask in zip(answers, words.view(np.uint8), strict=True):
        if answer.matcher.is_error():
            cause = answer.matcher.get_error().splitlines()[0]
            raise ValueError(f"llguidance cannot follow this json_schema: {cause:.300}. Correct or simplify it.")
        answer.computed = mask


@functools.cache
def executor() -> Any:
    from llguidance import LLExecutor

    return LLExecutor()


@functools.lru_cache(maxsize=16)
def json_answer(tokenizer: Any, schema: str, eos: tuple[int, ...]) -> JsonAnswer:
    """The constraint at the start of an answer. `schema` is JSON text."""
    vocabulary = llguidance_vocabulary(tokenizer, eos)
    from llguidance import LLMatcher

    grammar = LLMatcher.grammar_from_json_schema(schema, overrides=SPACING)  # type: ignore[arg-type]
    answer = JsonAnswer(LLMatcher(vocabulary, grammar, log_level=0), eos, vocabulary.vocab_size)
    compute_masks([answer])  # which refuses a schema that cannot be followed
    return answer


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
