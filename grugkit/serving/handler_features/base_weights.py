"""A folder that holds only a tokenizer or an adapter, whose weights lie elsewhere and may be gated."""

import os
from typing import Any

TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_HUB_TOKEN")
GATED = (
    "{} is gated. Ask for access on its Hub page, then set HF_TOKEN to a token of that account (on an endpoint: "
    "Settings, Environment variables)."
)


def from_pretrained(loader: Any, base: dict[str, Any], options: dict[str, Any]) -> Any:
    try:
        return loader.from_pretrained(base["name"], **options | {"revision": base["revision"], "token": hub_token()})
    except OSError as error:
        if "gated repo" in str(error):
            raise OSError(GATED.format(base["name"])) from None
        raise


def hub_token() -> str | None:
    for name in TOKEN_VARIABLES:
        if os.environ.get(name):
            return os.environ[name]
    return None
