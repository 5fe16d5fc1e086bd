"""What a server tells of itself: its models, and under llama.cpp its defaults."""

from typing import Any
from urllib.parse import urlencode

from ...serving.handler import Setting
from .client import NO_SUCH_ROUTE, Client, ServerError
from .replies import Unusable
from .servers import SERVERS

LASTING = ("id", "root", "parent", "meta", "max_model_len")  # of a model's entry; the rest changes with each start


def served_model(client: Client, wanted: str | None) -> dict[str, Any]:
    """The model's entry in the server's list."""
    listed = _listed_models(client)
    if listed is None:
        if wanted is None:
            raise ValueError(f"{client.url} lists no models; check the URL and kind=, or name one with model=")
        return {"id": wanted}
    if wanted is None and len(listed) == 1:
        (wanted,) = listed
    for name in (wanted, f"{wanted}:latest", f"models/{wanted}"):  # as Ollama and Gemini list them
        if name in listed:
            return listed[name]
    raise ValueError(f"{client.url} serves {', '.join(map(repr, listed)) or 'nothing'}; name one with model=")


def _listed_models(client: Client) -> dict[Any, Any] | None:
    """The server's models, or None if it has no such route. This also sets the client's base URL."""
    for url in client.api_urls():
        client.api_url = url
        try:
            return client.send("/v1/models", None, _entries)
        except ServerError as error:
            if error.status not in NO_SUCH_ROUTE:
                raise
    client.api_url = client.api_urls()[0]
    return None


def _entries(reply: Any) -> dict[str, Any]:
    try:
        entries = reply if isinstance(reply, list) else reply["data"] or ()
        return {entry["id"]: {name: entry[name] for name in LASTING if name in entry} for entry in entries}
    except (LookupError, TypeError):
        raise Unusable from None


def llama_cpp_defaults(client: Client, model: str) -> Setting:
    """The defaults that llama.cpp serves. Empty if it does not tell them, as behind a proxy that hides the route."""
    try:
        props = client.send(f"/props?{urlencode({'model': model})}", None, dict)
    except ServerError:
        return {}
    told = props.get("default_generation_settings", {}).get("params", {})
    defaults = {}
    for name, theirs in SERVERS["llama.cpp"].names.items():
        if theirs.default and isinstance(told.get(theirs.field), int | float):
            defaults[name] = round(told[theirs.field], 6)  # it holds them in float32
    if defaults.get("max_new_tokens", 0) <= 0:  # no limit
        defaults.pop("max_new_tokens", None)
    if defaults.get("top_k", 0) < 0:
        defaults["top_k"] = 0
    defaults.pop("thinking_budget", None)
    return defaults
