"""A handler's requests on the tree: record each call of `generate`, decode all together, hand the tokens back."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...decoding.engine import Engine, Work, unless_out_of_memory
from ...serving.jobs import Job
from ..protocol import finish_reason
from . import forms
from .probing import Exchange, Foreign, quietly
from .tap import Call


class Errand(NamedTuple):
    """One request to the handler."""

    request: Any
    seed: int | None


class HandlerEngine:
    def __init__(self, foreign: Foreign, kind: str, max_rows: int | None) -> None:
        self.foreign, self.kind = foreign, kind
        self.engine = None if foreign.opaque else Engine(foreign.model, foreign.tokenizer, "auto", max_rows)
        self.work = self.engine.work if self.engine else Work()

    def obstacle(self, errand: Errand) -> str | None:
        plan = self._plan(errand)
        return plan if isinstance(plan, str) else None

    def _plan(self, errand: Errand) -> Job | str:
        """The job that answers the errand's call of `generate`, or why the handler must run as it is."""
        if self.kind == "generate":
            return "engine='generate'"
        if self.engine is None:
            return self._plainly("the handler makes no call of generate")
        with quietly():
            calls = self.foreign.send(errand.request, self.foreign.pretend, errand.seed or 0).calls
        if len(calls) != 1 or calls[0].model is not self.foreign.model:
            return self._plainly(
                "the handler calls generate several times"
                if calls
                else "the handler answers some requests without the model"
            )
        reason = calls[0].obstacle() or self.engine.obstacle(calls[0].job())
        return self._plainly(reason) if reason else calls[0].job()

    def _plainly(self, reason: str) -> str:
        if self.kind == "tree":
            raise ValueError(
                f"engine='tree' cannot run this exactly ({reason}); engine='auto' calls the handler as it is"
            )
        return reason

    def run(self, errands: Sequence[Errand], deliver: Callable[[int, Any], None], alone: str | None = None) -> None:
        plans = [alone or self._plan(errand) for errand in errands]
        on_tree = [(index, plan) for index, plan in enumerate(plans) if isinstance(plan, Job)]

        def hand_back(place: int, tokens: tuple[int, ...]) -> None:
            index, job = on_tree[place]
            with quietly():
                exchange = self.foreign.send(
                    errands[index].request, lambda call: call.answer(tokens), errands[index].seed or 0
                )
            if [call.job() for call in exchange.calls] == [job]:
                deliver(index, self.reading(exchange))
            else:
                plans[index] = self._plainly("the handler's calls of generate depend on what it wrote, or on chance")
                self.work.tree -= 1

        if self.engine and on_tree:
            self.engine.run([job for _, job in on_tree], hand_back)
        for index, plan in enumerate(plans):
            if isinstance(plan, str) and (
                reading := unless_out_of_memory(self.call, errands[index], errands[index].seed or 0)
            ):
                self.work.generate += 1
                self.work.reasons[plan] += 1
                deliver(index, reading)

    def call(self, errand: Errand, seed: int | None) -> dict[str, Any]:
        return self.reading(self.foreign.send(errand.request, Call.run, seed))

    def reading(self, exchange: Exchange) -> dict[str, Any]:
        foreign = self.foreign
        error = exchange.error or next((call.error for call in exchange.calls if call.error), None)
        if error and "out of memory" in str(error).lower():
            raise error
        try:
            text = None if exchange.failure else forms.follow(exchange.reply, foreign.field)
        except (LookupError, TypeError):
            text = None
        if not isinstance(text, str):
            fault = exchange.failure or f"{forms.spell(foreign.field)} is no text in {exchange.reply!r:.200}"
            raise RuntimeError(f"the handler failed on {exchange.request!r:.300}: {fault}") from error
        calls = [call for call in exchange.calls if call.tokens is not None]
        if not calls:  # the count is of the reply, as the model's own is not known
            count = len(foreign.tokenizer.encode(text, add_special_tokens=False) if foreign.tokenizer else text.split())
            return {"output": text, "finish_reason": "unknown", "new_tokens": count}
        reason = finish_reason(calls[-1].job(), calls[-1].tokens, foreign.tokenizer)
        return {"output": text, "finish_reason": reason, "new_tokens": sum(len(call.tokens or ()) for call in calls)}
