"""Which model a server holds: its entry in the server's list, and its answer to one short prompt."""

from collections.abc import Callable, Sequence
from typing import Any

from ...serving.parameters import Setting
from .bodies import Unusable
from .client import REFUSED, Client, ServerError
from .probing import GREEDY


def served_model(client: Client, wanted: str | None) -> dict[str, Any]:
    """Its entry in the server's list, less what changes from one start to the next."""

    def entries(reply: Any) -> dict[str, Any]:
        try:
            kept = ("id", "root", "parent", "meta", "max_model_len")
            return {entry["id"]: {name: entry[name] for name in kept if name in entry} for entry in reply["data"]}
        except (LookupError, TypeError):
            raise Unusable from None

    try:
        listed = client.send("/v1/models", None, entries)
    except ServerError as error:
        if error.status not in (404, 405, 501):
            raise
        if wanted is None:
            raise ValueError(
                f"{client.url} lists no models; check the URL and kind=, or name one with model="
            ) from None
        return {"id": wanted}
    if wanted is None and len(listed) == 1:
        (wanted,) = listed
    if wanted not in listed:
        raise ValueError(f"{client.url} serves {', '.join(map(repr, listed)) or 'nothing'}; name one with model=")
    return listed[wanted]


def steady_answer(ask: Callable[[Setting], str]) -> list[str]:
    """The short greedy answer that two of three requests agree on, as a list of one text or of none."""
    short = {**GREEDY, "max_new_tokens": 8}
    answers = []
    try:
        for _ in range(3):
            answer = ask(short)
            if answer in answers:
                return [answer]
            answers.append(answer)
    except ServerError as error:
        if error.status not in REFUSED or "temperature" not in str(error):
            raise
        ask(short | {"temperature": 1.0})  # OpenAI's reasoning models take no other
    return []


def possible_answers(now: list[str], recorded: Sequence[list[str]]) -> list[list[str]]:
    """Those that a store's generations may lie under, each once. The first two releases recorded none."""
    respaced = [" ".join(text.split()) for text in now]
    answers = []
    for answer in (now, *recorded, [], respaced):
        if answer not in answers:
            answers.append(answer)
    return answers


def on_a_change(now: list[str], before: list[str], same_model: bool) -> str:
    difference = (
        f"The server answers the prompt that identifies it with {_quoted(now)}, and the store's generations "
        f"come from when it answered with {_quoted(before)}."
    )
    if same_model:
        return f"{difference} They are reused, as same_model=True asks."
    return (
        f"{difference} Its weights may have changed, so this sweep cannot resume from them. If it is the same "
        "model, connect with same_model=True (--same-model)."
    )


def _quoted(answer: list[str]) -> str:
    if not answer:
        return "a different text each time"
    return repr(answer[0])
