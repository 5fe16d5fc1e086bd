"""A folder that holds only a tokenizer or an adapter, whose weights lie elsewhere and may be gated."""

import os
from typing import Any

from ..core import PARTS, EndpointHandler

TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE_HUB_TOKEN")
GATED = (
    "{} is gated. Ask for access on its Hub page, then set HF_TOKEN to a token of that account (on an endpoint: "
    "Settings, Environment variables)."
)


class BaseWeights(EndpointHandler):
    serves = {"weights that lie elsewhere"}

    def from_pretrained(self, what: str, source: str, **options: Any) -> Any:
        source = self.facts["loading"][what].get("source", source)
        try:
            return super().from_pretrained(what, source, token=hub_token(), **options)
        except OSError as error:
            if "gated repo" in str(error):
                raise OSError(GATED.format(source)) from None
            raise


def hub_token() -> str | None:
    for name in TOKEN_VARIABLES:
        if os.environ.get(name):
            return os.environ[name]
    return None


PARTS.append(BaseWeights)
