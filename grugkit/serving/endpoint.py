"""The class that Inference Endpoints looks for."""

from pathlib import Path
from typing import Any

import torch

from .checkpoint import Checkpoint, choose_device, holds_model
from .parameters import log
from .precision import choose_dtype, supports_bfloat16
from .profile import CONFIG_NAME, read_config
from .server import Server


class EndpointHandler:
    """What the endpoint builds and calls. It serves the model in `path`, or else the one that the config names."""

    def __init__(self, path: str = "") -> None:
        folder = Path(path or Path(__file__).parent)
        config = read_config(folder / CONFIG_NAME)
        profile = config["profile"]
        tuned = config["model"]
        if holds_model(folder):
            name = str(folder)
        elif tuned.get("name"):
            name = tuned["name"]
        else:
            raise ValueError(f"{folder} holds no model, and {CONFIG_NAME} names none; put these files beside the model")
        trust_remote_code = tuned.get("trust_remote_code") is True
        checkpoint = Checkpoint(name, profile, tuned.get("revision"), tuned.get("weights_revision"), trust_remote_code)
        device = choose_device()
        if tuned.get("device") == device and (tuned["dtype"] != "bfloat16" or supports_bfloat16(device)):
            dtype = getattr(torch, tuned["dtype"])
        else:
            dtype = choose_dtype(device)
        if tuned.get("dtype") and dtype != getattr(torch, tuned["dtype"]):
            log.warning("Tuned in %s on %s, serving in %s on %s.", tuned["dtype"], tuned["device"], dtype, device)
        self.model = checkpoint.load(device, dtype)
        self.tokenizer = checkpoint.tokenizer
        if tuned.get("digest") not in (None, checkpoint.digest()):
            log.warning("These defaults were tuned on %s, and this is another model. Tune again.", tuned.get("name"))
        self.server = Server(self.model, self.tokenizer, profile)
        self.server.check_constraints(self.server.resolver.defaults)

    def __call__(self, data: dict[str, Any]) -> Any:
        return self.server(data)
