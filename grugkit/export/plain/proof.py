"""Running a plain handler without weights, to see that it calls `generate` as the sweep did."""

import json
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ...backends.prompts import given_for
from ...backends.tokens import undated
from ...evidence.run import Run
from ...serving.checkpoint import choose_loader
from ...serving.jobs import first_constraint, first_new_position, stop_criteria
from ...serving.parameters import OFF, Setting, is_active
from ...serving.profile import CONFIG_NAME
from ...space import decoding_of
from .facts import Facts, Refusal


class Recorder:
    """Takes the place of the model, and keeps the arguments of the last call of `generate`."""

    device = torch.device("cpu")
    generation_config: Any = None

    def eval(self) -> "Recorder":
        return self

    def register_forward_hook(self, hook: Any) -> None:
        """Nothing is computed that could overflow."""

    def generate(self, ids: torch.Tensor, attention_mask: torch.Tensor, tokenizer: Any, **keywords: Any) -> Any:
        self.ids = tuple(ids[0].tolist())
        self.keywords = keywords
        keywords["candidates"] = len(ids)
        for processor in keywords.pop("logits_processor", ()):
            keywords["constraint"] = repr(processor.first)
        for stop in keywords.pop("stopping_criteria", ()):
            keywords["answer_stop"] = {"stops": tuple(stop.stops), "tags": tuple(stop.tags), "opened": stop.opened}
        return ids


def prove(run: Run, setting: Setting, source: str, config: dict[str, Any], facts: Facts) -> None:
    """Raise a `Refusal` unless the handler gives `generate` the measured token ids and keywords for every example."""
    server = facts.server
    setting = decoding_of(setting)
    handler = _without_weights(source, config, facts)
    token_ids = {name: getattr(handler.model.generation_config, name) for name in run.description["token_ids"]}
    for example in run.examples:
        given = given_for(example.columns, server.profile, server.prompter.can_chat)
        with undated():
            prompt = server.prompter(given, server.prompt_budget(setting))
            if prompt.shortened:
                raise Refusal(f"the input of example {example.id!r} was shortened to fit, and it does not shorten")
            try:
                handler({"inputs": given})
            except ValueError as error:
                raise Refusal(f"it refuses example {example.id!r} ({error})") from None
        if handler.model.ids != prompt.ids:
            raise Refusal(f"it builds another prompt for example {example.id!r}")

        job = server.job(prompt, setting)
        measured = _in_effect(run.description["token_ids"] | job.keywords | {"candidates": setting.get("candidates")})
        constraint = first_constraint(job, server.tokenizer, first_new_position(server.model, len(prompt.ids)))
        if constraint:
            measured = {name: value for name, value in measured.items() if name not in ("reasoning", "json_schema")}
            measured["constraint"] = repr(constraint)
        if stop_criteria(job, server.tokenizer) is None:  # the tokenizer cannot write them
            measured.pop("stop_strings", None)
        served = _in_effect(token_ids | handler.model.keywords)
        for name in sorted(measured.keys() | served.keys()):
            if measured.get(name) != served.get(name):
                raise Refusal(
                    f"it gives generate {name}={served.get(name)!r}, and the sweep gave {measured.get(name)!r}"
                )


def _without_weights(source: str, config: dict[str, Any], facts: Facts) -> Any:
    """The handler, started on the real tokenizer with a `Recorder` as its model."""
    namespace: dict[str, Any] = {"__name__": "handler"}
    exec(compile(source, "handler.py", "exec"), namespace)
    namespace["with_adapter"] = lambda model, *_, **__: model
    namespace["penalised"] = lambda keywords, _: keywords  # so that the two penalties can be compared as numbers
    checkpoint = facts.checkpoint
    loader = choose_loader(checkpoint.config, checkpoint.profile)
    config = {**config, "model": {**config["model"], "name": checkpoint.own.name}}
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(loader, "from_pretrained", return_value=Recorder()):
        (Path(folder) / CONFIG_NAME).write_text(json.dumps(config))
        try:
            return namespace["EndpointHandler"](folder)
        except ValueError as error:
            raise Refusal(f"it does not start ({error})") from None


def _in_effect(keywords: Setting) -> Setting:
    """The keywords that can change the text."""
    kept = {}
    for name, value in keywords.items():
        is_off = value is None or (value == OFF.get(name) and name != "max_new_tokens")
        if not is_off and is_active(name, keywords):
            kept[name] = value
    return kept
