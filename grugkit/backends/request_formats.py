"""The request bodies and reply fields of a handler that grugkit did not write.

A request format, or `form`, is a request body with placeholders: "{input}" for the text, "{messages}" for a
conversation, "{tools}" or any other column by name, and "{parameters}" where the parameters go.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

Route = tuple[str | int, ...]  # the keys and indices that lead to a part of some JSON data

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
PARAMETER_PATHS: list[Route] = [("parameters",), (), ("inputs",), ("inputs", "parameters")]  # where a body has them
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
    if isinstance(form, Mapping):
        form = list(form.values())
    if isinstance(form, list):
        return {name for part in form for name in placeholders(part)}
    return set()


def check(form: Any) -> None:
    if not (isinstance(form, Mapping) and placeholders(form) - {"parameters", "tools"}):
        raise ValueError(
            f'form must be a request body with a placeholder, such as {{"inputs": {{"text": "{{input}}"}}}}, got '
            f"{form!r:.80}"
        )


def columns_in(form: Any) -> list[str]:
    """The columns that a form names, beside the input."""
    return sorted(placeholders(form) - {"input", "messages", "parameters"})


def check_values(form: Any, values: Mapping[str, Any]) -> None:
    for name in placeholders(form) - {"parameters", "tools"}:
        if values.get(name) is None:
            raise ValueError(f"the request form names {{{name}}}, which the example does not have")


def parameter_paths(form: Any) -> list[Route]:
    """Where the form has "{parameters}"."""
    return [route for route, text in leaves(form) if text == "{parameters}"]


def request_for(form: Any, values: Mapping[str, Any], parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The filled form, with the parameters in the place of "{parameters}", or else under that name."""
    check_values(form, values)
    body = fill(form, values)
    if parameters:
        path = (parameter_paths(form) or PARAMETER_PATHS)[0]
        holder = follow(body, path[:-1])
        holder[path[-1]] = {**holder.get(path[-1], {}), **parameters}
    return body


def fill(form: Any, values: Mapping[str, Any]) -> Any:
    """The form with its placeholders replaced, once: braces in a value stay text."""
    if isinstance(form, Mapping):
        filled = {key: fill(part, values) for key, part in form.items() if part != "{parameters}"}
        return {key: value for key, value in filled.items() if value is not None or form[key] != "{tools}"}
    if isinstance(form, list):
        return [fill(part, values) for part in form]
    if not isinstance(form, str):
        return form
    whole = PLACEHOLDER.fullmatch(form)
    if whole:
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
    """The routes to the texts with this name, which is their last key or all their keys joined by dots."""
    return [route for route, _ in leaves(reply) if name in (_dotted(route), *route[-1:])]


def _dotted(route: Route) -> str:
    return ".".join(map(str, route))


def text_at(reply: Any, routes: Iterable[Sequence[str | int]]) -> str | None:
    """The text at the first of these routes that the reply has."""
    texts = dict(leaves(reply))
    return next((texts[tuple(route)] for route in routes if tuple(route) in texts), None)


def find_field(reply: Any, written: str | None, asked: str, name: str | None) -> Route:
    """Where a reply holds the generated text. `written` is what the model was made to write, if that is known."""
    texts = dict(leaves(reply))
    if name is None:
        routes = _likeliest(texts, written, asked)
        problem = "cannot tell which field of the reply holds the text"
    else:
        routes = routes_called(reply, name)
        problem = f"field={name!r} names no single text of the reply"
    if len(routes) != 1:
        options = ", ".join(repr(_dotted(route)) for route in texts) or "none"
        raise ValueError(f"{problem}; pass field= with one of: {options}")
    return routes[0]


def _likeliest(texts: Mapping[Route, str], written: str | None, asked: str) -> list[Route]:
    """The routes most likely to hold the text. Each test narrows the choice, unless it would leave nothing."""
    routes = list(texts)
    if written:
        routes = [route for route in routes if written.casefold() in texts[route].casefold()] or routes
    routes = [route for route in routes if asked not in texts[route]] or routes
    for field in USUAL_FIELDS:
        usual = [route for route in routes if route[-1:] == (field,)]
        if usual:
            return usual
    return routes
