"""What the back ends that hold a transformers model have in common."""

from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import torch

from ..common.fingerprints import fingerprint
from ..decoding import hardware
from ..decoding.noise import random_sample
from ..profiles.parameters import as_ids
from ..serving.handler import Job, main_device, stop_criteria
from ..serving.handler_features.reasoning import answer_stop
from .backend import Backend, Task
from .description import Identity

if TYPE_CHECKING:
    from ..tuning.store import Store

FIXED_DAY = datetime(2000, 1, 1)  # what a chat template prints for today in a store key, which must outlast the day
NO_WORKERS = "each worker loads the model itself, so workers= needs one from gk.load(a Hub id or a folder)"
AS_SERVED = "held-out requests run one at a time, as they are served"


def identity_of(model: Any, name: str | None = None, **more: Any) -> Identity:
    return Identity(name, hardware.dtype_name(model.dtype), main_device(model).type, model.config.model_type, **more)


def tokenizer_fingerprint(tokenizer: Any) -> str:
    """A hash of the vocabulary, the chat template, and how one sample text is split."""
    sample = tokenizer(" A sample: 1,234 cafés.\n")["input_ids"]
    return fingerprint(tokenizer.get_vocab(), tokenizer.chat_template, sample)


def reason_to_run_alone(task: Task, identity: Identity) -> str | None:
    if task.as_served and identity.rounds_in_batches:
        return AS_SERVED
    return None


def stored_apart(task: Task, identity: Identity, engine: str) -> bool:
    """Whether no generation from a batch may stand in for this task's."""
    return identity.rounds_in_batches and (task.as_served or engine == "generate")


def on_other_random_numbers(store: "Store", backend: Backend, tasks: Sequence[Task], device: torch.device) -> list[str]:
    """Warn if stored samples were drawn on another kind of GPU, where a seed gives other numbers."""
    sampled = [task for task in tasks if task.seed is not None]
    if not sampled or device.type == "meta":
        return []
    here = {"device": hardware.describe_device(device), "numbers": fingerprint(random_sample(device))}
    others = [each["device"] for each in store.probe_answers(backend.fingerprint) if each["numbers"] != here["numbers"]]
    reused = store.generations(map(backend.key, sampled))  # before writing, so that a damaged store is left alone
    store.add_probe_answer(backend.fingerprint, here)
    if not others or not reused:
        return []
    return [
        f"The store holds samples that were drawn on {others[0]}, whose random numbers differ from those of "
        f"{here['device']}. They are reused, and are as fair as any, but their seeds give other texts here. To draw "
        "them all here, use another store=."
    ]


def finish_reason(job: Job, tokens: Any, tokenizer: Any) -> str:
    """Why a generation ended: "eos", "stop" (a stop string), or "length" when the limit cut it off."""
    keywords = job.setting
    at_limit = len(tokens) >= keywords["max_new_tokens"]
    if tokens and tokens[-1] in as_ids(keywords.get("eos_token_id")):
        if at_limit and keywords.get("forced_eos_token_id") is not None:
            return "length"
        return "eos"
    if not at_limit:
        return "stop"
    criteria = stop_criteria(tokenizer, *keywords.get("stop_strings") or ())
    if criteria and criteria(torch.tensor([tokens]), None)[0]:
        return "stop"
    in_answer = answer_stop(tokenizer, job)
    if in_answer and in_answer.has_ended(tokens):
        return "stop"
    return "length"


def end_of_turn(tokenizer: Any, chat_template: str | None) -> int | None:
    """The added token with which the chat template closes an assistant's turn, if it has one."""
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Goodbye"}]
    try:
        text = tokenizer.apply_chat_template(turns, chat_template=chat_template, tokenize=False)
    except Exception:  # a template can raise any kind, and building the prompts will report it
        return None
    _, found, after = text.rpartition("Goodbye")
    if not found:
        return None
    tokens = tokenizer.encode(after, add_special_tokens=False)
    first = next((token for token in tokens if tokenizer.decode([token]).strip()), None)
    return first if first in tokenizer.added_tokens_decoder else None
