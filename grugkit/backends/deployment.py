"""From what a run recorded of its model to the way that it is exported."""

import json
from typing import Any

from ..serving.parameters import Setting
from ..serving.requests import valid_request
from .local.deployment import ProfileDeployment
from .own_handler.deployment import WrapperDeployment
from .protocol import Deployment


def deployment_of(description: dict[str, Any], defaults: Setting, versions: dict[str, str]) -> Deployment:
    if "original" in description:
        return WrapperDeployment(description["original"])
    return ProfileDeployment(description, defaults, versions["transformers"])


def sample_request(config: dict[str, Any]) -> dict[str, Any]:
    """A request that the export with this config answers."""
    if "original" in config:
        return config["original"]["sample_request"]
    return json.loads(valid_request(config["profile"]))
