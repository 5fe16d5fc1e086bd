"""The request bodies and reply fields of a handler that grugkit did not write.

A form is a request body with placeholders: "{input}" for the text, "{messages}" for a conversation, "{tools}" or any
other column by name, and "{parameters}" where the parameters go.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

Route = tuple[str | int, ...]

CHAT_FORMS = [
    {"inputs": {"messages": "{messages}", "tools": "{tools}"}},
    {"inputs": "{messages}"},
    {"inputs": "", "messages": "{messages}", "tools": "{tools}"},
]
TEXT_FORMS = [
    {"inputs": "{input}"},
    {"inputs": ["{input}"]},
    *({"inputs": {key: "{input}"}} for key in ("text", "prompt", "question")),
    *({"inputs": "", key: "{input}"} for key in ("text", "prompt", "question", "article")),
]
HOMES: list[Route] = [("parameters",), (), ("inputs",), ("inputs", "parameters")]
USUAL_FIELDS = (
    "answer",
    "generated_text",
    "summary_text",
    "translation_text",
    "content",
    "response",
    "text",
    "output",
    "summary",
    "result",
)
PLACEHOLDER = re.compile(r"\{(\w+)\}")


def leaves(data: Any, route: Route = ()) -> Iterator[tuple[Route, str]]:
    """Each text in JSON data, with the way to it. A conversation gives its last turn, and a list its first item."""
    if isinstance(data, str):
        yield route, data
    elif isinstance(data, Mapping):
        for key, value in data.items():
            yield from leaves(value, (*route, key))
    elif isinstance(data, list | tuple) and data:
        index = -1 if isinstance(data[0], Mapping) and "role" in data[0] else 0
        yield from leaves(data[index], (*route, index))


def placeholders(form: Any) -> set[str]:
    if isinstance(form, str):
        return set(PLACEHOLDER.findall(form))
    parts = form.values() if isinstance(form, Mapping) else form if isinstance(form, list) else ()
    return {name for part in parts for name in placeholders(part)}


def fill(form: Any, values: Mapping[str, Any]) -> Any:
    """The form with its placeholders replaced, once: braces in a value stay text."""
    if isinstance(form, Mapping):
        filled = {key: fill(part, values) for key, part in form.items() if part != "{parameters}"}
        return {key: value for key, value in filled.items() if value is not None or form[key] != "{tools}"}
    if isinstance(form, list):
        return [fill(part, values) for part in form]
    if not isinstance(form, str):
        return form
    if whole := PLACEHOLDER.fullmatch(form):
        return values.get(whole[1])
    return PLACEHOLDER.sub(lambda match: str(values[match[1]]), form)


def values_of(given: Any) -> dict[str, Any]:
    """What placeholders can name, for a text, a conversation or a whole example."""
    values = dict(given) if isinstance(given, Mapping) else {"input": given}
    text = values.pop("messages", None) or values.pop("input", None)
    if isinstance(text, str):
        return {**values, "input": text, "messages": [{"role": "user", "content": text}]}
    return {**values, "messages": text}


def follow(data: Any, route: Route) -> Any:
    for step in route:
        data = data[step]
    return data


def spell(route: Route) -> str:
    return "reply" + "".join(f"[{step!r}]" for step in route)


def routes_called(reply: Any, name: str | None) -> list[Route]:
    return [route for route, _ in leaves(reply) if name in (".".join(map(str, route)), *route[-1:])]


def text_at(reply: Any, routes: Iterable[Sequence[str | int]]) -> str | None:
    """The text at the first of these routes that the reply has."""
    texts = dict(leaves(reply))
    return next((texts[tuple(route)] for route in routes if tuple(route) in texts), None)


def find_field(reply: Any, written: str | None, asked: str, name: str | None) -> Route:
    """Where a reply holds the generated text. `written` is what the model was made to write, if that is known."""
    texts = dict(leaves(reply))
    routes = list(texts)
    if name is not None:
        routes = routes_called(reply, name)
    else:
        routes = [route for route in routes if written and written.casefold() in texts[route].casefold()] or routes
        routes = [route for route in routes if asked not in texts[route]] or routes
        usual = ([route for route in routes if route and route[-1] == field] for field in USUAL_FIELDS)
        routes = next(filter(None, usual), routes)
    if len(routes) != 1:
        options = ", ".join(repr(".".join(map(str, route))) for route in texts) or "none"
        start = (
            "cannot tell which field of the reply holds the text"
            if name is None
            else f"field={name!r} names no single text of the reply"
        )
        raise ValueError(f"{start}; pass field= with one of: {options}")
    return routes[0]
