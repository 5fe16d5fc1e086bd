"""A handler's requests on the decode tree.

Each request runs twice. The first time records its call of `generate`. All those calls are then decoded together, and
the second time the call is answered with its tokens, so that the handler builds its own reply.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...common.progress import ProgressCallback
from ...common.work import ASKED_FOR, Fallback, Work
from ...decoding.engine import Engine
from ...decoding.hardware import is_out_of_memory, unless_out_of_memory
from ...serving.handler import Job
from .. import request_formats
from ..tokens import finish_reason
from .interceptor import GenerateCall
from .probing import Exchange, ProbedHandler, quietly
from .wrapper import Overrides


class HandlerRequest(NamedTuple):
    body: Any
    seed: int | None
    overrides: dict[str, Any]  # for its call of `generate`, as an export's config holds them


class RequestRunner:
    def __init__(self, probed: ProbedHandler, engine_kind: str, max_rows: int | None) -> None:
        self.probed = probed
        self.engine_kind = engine_kind
        self.engine = None
        self.work = Work()
        if not probed.is_opaque:
            self.engine = Engine(probed.model, probed.tokenizer, engine_kind, max_rows)
            self.work = self.engine.work

    def plan(self, request: HandlerRequest) -> Job | str:
        """The job that answers the request's call of `generate`, or why the handler must run as it is."""
        if self.engine_kind == "generate":
            return ASKED_FOR
        if self.engine is None:
            return self._fall_back("the handler makes no call of generate")
        calls = self._send_quietly(request, self.probed.fake_answer).calls
        if not calls:
            return self._fall_back("the handler answers some requests without the model")
        if len(calls) > 1 or calls[0].model is not self.probed.model:
            return self._fall_back("the handler calls generate several times")
        if reason := calls[0].fallback_reason():
            return self._fall_back(reason)
        job = calls[0].job()
        found = self.engine.fallback(job)
        return found.reason if found and found.alone else job

    def fallback(self, request: HandlerRequest) -> Fallback | None:
        plan = self.plan(request)
        if isinstance(plan, str):
            return Fallback(plan, alone=True)
        assert self.engine
        return self.engine.fallback(plan)

    def _fall_back(self, reason: str) -> str:
        if self.engine_kind == "tree":
            raise ValueError(
                f"engine='tree' cannot run this exactly ({reason}); engine='auto' calls the handler as it is"
            )
        return reason

    def run(
        self, requests: Sequence[HandlerRequest], alone: Sequence[str | None], on_progress: ProgressCallback
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each request's index and record as it finishes. `alone` holds any reason to call the handler as it is."""
        plans = [reason or self.plan(request) for request, reason in zip(requests, alone, strict=True)]
        on_tree = [(index, plan) for index, plan in enumerate(plans) if isinstance(plan, Job)]
        tree_share = len(on_tree) / len(plans)
        if self.engine:
            jobs = [job for _, job in on_tree]
            for position, tokens in self.engine.run(jobs, (), lambda done: on_progress(tree_share * done)):
                index, job = on_tree[position]
                exchange = self._send_quietly(requests[index], functools.partial(GenerateCall.answer, tokens=tokens))
                if [call.job() for call in exchange.calls] == [job]:
                    yield index, self._record(exchange)
                else:
                    plans[index] = self._fall_back(
                        "the handler's calls of generate depend on what it wrote, or on chance"
                    )
                    self._uncount(job)
        for index, (request, plan) in enumerate(zip(requests, plans, strict=True)):
            if isinstance(plan, str):
                record = unless_out_of_memory(self.call, request, request.seed or 0)
                if record:
                    self.work.generate += 1
                    self.work.reasons[plan] += 1
                    yield index, record
            on_progress(tree_share + (1 - tree_share) * (index + 1) / len(plans))

    def _uncount(self, job: Job) -> None:
        """Take a job out of the counters, since its generation was not used."""
        found = self.engine and self.engine.fallback(job)
        if found:
            self.work.generate -= 1
            self.work.reasons -= Counter([found.reason])
        else:
            self.work.tree -= 1

    def call(self, request: HandlerRequest, seed: int | None) -> dict[str, Any]:
        """Run the handler as it is."""
        overrides = Overrides(request.overrides, {})
        return self._record(self.probed.send(request.body, GenerateCall.run, seed, overrides=overrides))

    def _send_quietly(self, request: HandlerRequest, respond: Callable[[GenerateCall], Any]) -> Exchange:
        with quietly():
            return self.probed.send(
                request.body, respond, request.seed or 0, overrides=Overrides(request.overrides, {})
            )

    def _record(self, exchange: Exchange) -> dict[str, Any]:
        probed = self.probed
        error = exchange.first_error
        if error and is_out_of_memory(error):
            raise error
        text = request_formats.text_at(exchange.reply, probed.fields)
        if exchange.failure or text is None:
            fault = exchange.failure or f"{request_formats.spell(probed.field)} is no text in {exchange.reply!r:.200}"
            raise RuntimeError(f"the handler failed on {exchange.request!r:.300}: {fault}") from error

        calls = [call for call in exchange.calls if call.tokens is not None]
        reason = "unknown"
        if calls:
            reason = finish_reason(calls[-1].job(), calls[-1].tokens, probed.tokenizer)
            new_tokens = sum(len(call.tokens or ()) for call in calls)
        elif probed.tokenizer:  # the model's own count is not known, so the reply is counted
            new_tokens = len(probed.tokenizer.encode(text, add_special_tokens=False))
        else:
            new_tokens = len(text.split())
        record = {"output": text, "finish_reason": reason, "new_tokens": new_tokens}
        if calls:
            record["prompt_tokens"] = sum(len(call.ids) for call in calls)
        return record
