"""A handler's requests on the tree: record each call of `generate`, decode all together, hand the tokens back."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...common.progress import ProgressCallback
from ...decoding.engine import Engine, Work, unless_out_of_memory
from ...decoding.hardware import is_out_of_memory
from ...serving.jobs import Job
from .. import forms
from ..tokens import finish_reason
from .probing import Exchange, OwnHandler, quietly
from .tap import Call
from .wrapper import Overlay


class Request(NamedTuple):
    """One request to the handler."""

    body: Any
    seed: int | None
    laid: dict[str, Any]  # over its call of `generate`, as an export's config says it

    def overlay(self) -> Overlay:
        return Overlay(self.laid, {})


class Runner:
    def __init__(self, probed: OwnHandler, kind: str, max_rows: int | None) -> None:
        self.probed, self.kind = probed, kind
        self.engine = None if probed.opaque else Engine(probed.model, probed.tokenizer, kind, max_rows)
        self.work = self.engine.work if self.engine else Work()

    def plan(self, request: Request) -> Job | str:
        """The job that answers the request's call of `generate`, or why the handler must run as it is."""
        if self.kind == "generate":
            return "engine='generate'"
        if self.engine is None:
            return self._plainly("the handler makes no call of generate")
        with quietly():
            calls = self.probed.send(
                request.body, self.probed.pretend, request.seed or 0, overlay=request.overlay()
            ).calls
        if len(calls) != 1 or calls[0].model is not self.probed.model:
            return self._plainly(
                "the handler calls generate several times"
                if calls
                else "the handler answers some requests without the model"
            )
        reason = calls[0].fallback_reason() or self.engine.fallback_reason(calls[0].job())
        return self._plainly(reason) if reason else calls[0].job()

    def _plainly(self, reason: str) -> str:
        if self.kind == "tree":
            raise ValueError(
                f"engine='tree' cannot run this exactly ({reason}); engine='auto' calls the handler as it is"
            )
        return reason

    def run(
        self, requests: Sequence[Request], alone: Sequence[str | None], on_progress: ProgressCallback
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each request's number and record as it finishes. `alone` holds any reason to call the handler as it is."""
        plans = [reason or self.plan(request) for request, reason in zip(requests, alone, strict=True)]
        on_tree = [(index, plan) for index, plan in enumerate(plans) if isinstance(plan, Job)]
        jobs, share = [job for _, job in on_tree], len(on_tree) / len(plans)
        for place, tokens in self.engine.run(jobs, (), lambda done: on_progress(share * done)) if self.engine else ():
            index, job = on_tree[place]
            exchange = self._hand_back(requests[index], tokens)
            if [call.job() for call in exchange.calls] == [job]:
                yield index, self.record(exchange)
            else:
                plans[index] = self._plainly("the handler's calls of generate depend on what it wrote, or on chance")
                self.work.tree -= 1
        for index, (request, plan) in enumerate(zip(requests, plans, strict=True)):
            if isinstance(plan, str) and (record := unless_out_of_memory(self.call, request, request.seed or 0)):
                self.work.generate += 1
                self.work.reasons[plan] += 1
                yield index, record
            on_progress(share + (1 - share) * (index + 1) / len(plans))

    def _hand_back(self, request: Request, tokens: Sequence[int]) -> Exchange:
        with quietly():
            return self.probed.send(
                request.body, lambda call: call.answer(tokens), request.seed or 0, overlay=request.overlay()
            )

    def call(self, request: Request, seed: int | None) -> dict[str, Any]:
        return self.record(self.probed.send(request.body, Call.run, seed, overlay=request.overlay()))

    def record(self, exchange: Exchange) -> dict[str, Any]:
        probed = self.probed
        error = exchange.error or next((call.error for call in exchange.calls if call.error), None)
        if error and is_out_of_memory(error):
            raise error
        text = None if exchange.failure else forms.text_at(exchange.reply, probed.fields)
        if text is None:
            fault = exchange.failure or f"{forms.spell(probed.field)} is no text in {exchange.reply!r:.200}"
            raise RuntimeError(f"the handler failed on {exchange.request!r:.300}: {fault}") from error
        calls = [call for call in exchange.calls if call.tokens is not None]
        if not calls:  # the count is of the reply, as the model's own is not known
            count = len(probed.tokenizer.encode(text, add_special_tokens=False) if probed.tokenizer else text.split())
            return {"output": text, "finish_reason": "unknown", "new_tokens": count}
        reason = finish_reason(calls[-1].job(), calls[-1].tokens, probed.tokenizer)
        return {"output": text, "finish_reason": reason, "new_tokens": sum(len(call.tokens or ()) for call in calls)}
