"""From what a run recorded of its model to the way that it is exported."""

import json
from typing import Any

from ..serving.parameters import Setting
from ..serving.requests import valid_request
from .local.deployment import ProfileDeployment
from .own_handler.deployment import WrapperDeployment
from .protocol import Deployment
from .remote.deployment import ServerDeployment
from .remote.servers import HANDLER, TARGETS, check_choice


def deployment_of(
    description: dict[str, Any], defaults: Setting, versions: dict[str, str], target: str | None = None
) -> Deployment:
    """With no `target`, for whatever served the run."""
    if target is None:
        target = description.get("server", HANDLER)
    else:
        check_target(description, target)
    if target != HANDLER or "server" in description:
        return ServerDeployment(description, str(target))
    if "original" in description:
        return WrapperDeployment(description["original"])
    return ProfileDeployment(description, defaults, versions["transformers"])


def prompts_are_hidden(description: dict[str, Any]) -> bool:
    """Whether a handler that grugkit did not write builds them, here or behind a URL."""
    return "original" in description or description.get("server") == HANDLER


def check_target(description: dict[str, Any], target: str) -> None:
    check_choice("target", target, TARGETS)
    if target != HANDLER and prompts_are_hidden(description):
        raise ValueError(
            f"this model's prompts come from its handler.py, which {target} does not run; describe them as a "
            "gk.Profile, and sweep with gk.load"
        )
    if target == HANDLER and description.get("server", HANDLER) != HANDLER:
        raise ValueError("a run on a server knows no weights for a handler to load; sweep them with gk.load")


def check_handler(description: dict[str, Any], handler: str, target: str | None) -> None:
    """Refuse a plain handler where the export has no handler of grugkit's."""
    check_choice("handler", handler, ("full", "plain"))
    if handler == "full":
        return
    if "original" in description:
        cause = "this model has its own handler.py, which the export wraps"
    elif "server" in description or target not in (None, HANDLER):
        cause = "this export is for a server, and has no handler.py"
    else:
        return
    raise ValueError(
        f'handler="plain" is for a model under a profile, and {cause}; leave it out, or use handler="full"'
    )


def sample_request(config: dict[str, Any]) -> dict[str, Any]:
    """A request that the export with this config answers."""
    if "original" in config:
        return config["original"]["sample_request"]
    return json.loads(valid_request(config["profile"]))
