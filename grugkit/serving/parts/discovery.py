"""Working out the facts at the start, for a config that holds none."""

from pathlib import Path

from ..checkpoint import Checkpoint, holds_model
from ..core import PARTS, EndpointHandler, require
from ..facts import model_facts, request_facts


class Discovery(EndpointHandler):
    serves = {"a config without facts"}

    def load(self, folder: Path) -> None:
        if not self.facts:
            tuned = self.tuned
            name = str(folder) if holds_model(folder) else tuned.get("name")
            require(name, f"{folder} holds no model, and its config names none; put these files beside the model")
            revisions = (tuned.get("revision"), tuned.get("weights_revision"))
            checkpoint = Checkpoint(name, self.profile, *revisions, tuned.get("trust_remote_code") is True)
            self.facts = model_facts(checkpoint.skeleton(), checkpoint.tokenizer, self.profile)
            self.facts |= request_facts(self.profile, PARTS)
            self.facts["loading"] = checkpoint.loading()
            if checkpoint.own == checkpoint.base:
                self.facts["loading"]["digest"] = tuned.get("digest")
        super().load(folder)


PARTS.append(Discovery)
