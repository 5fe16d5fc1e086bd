"""The class that Inference Endpoints looks for."""

from pathlib import Path
from typing import Any

import torch

from .checkpoint import Checkpoint, choose_device, choose_dtype, holds_model
from .parameters import log
from .profile import CONFIG_NAME, read_config
from .server import Server


class EndpointHandler:
    """What the endpoint builds and calls. It serves the model in `path`, or else the one that the config names."""

    def __init__(self, path: str = "") -> None:
        folder = Path(path or Path(__file__).parent)
        config = read_config(folder / CONFIG_NAME)
        profile, tuned = config["profile"], config["model"]
        here = holds_model(folder)
        if not here and not tuned.get("name"):
            raise ValueError(f"{folder} holds no model, and {CONFIG_NAME} names none; put these files beside the model")
        checkpoint = Checkpoint(
            str(folder) if here else tuned["name"],
            profile,
            tuned.get("revision"),
            tuned.get("weights_revision"),
            tuned.get("trust_remote_code") is True,
        )
        device = choose_device()
        dtype = getattr(torch, tuned["dtype"]) if tuned.get("device") == device else choose_dtype(device)
        if tuned.get("dtype") and dtype != getattr(torch, tuned["dtype"]):
            log.warning("Tuned in %s on %s, serving in %s on %s.", tuned["dtype"], tuned["device"], dtype, device)
        self.model, self.tokenizer = checkpoint.load(device, dtype), checkpoint.tokenizer
        if tuned.get("digest") not in (None, checkpoint.digest()):
            log.warning("These defaults were tuned on %s, and this is another model. Tune again.", tuned.get("name"))
        self.server = Server(self.model, self.tokenizer, profile)

    def __call__(self, data: dict[str, Any]) -> Any:
        return self.server(data)
