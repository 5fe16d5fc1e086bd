"""The export of a model under a profile: grugkit's own handler, and what it needs installed."""

from pathlib import Path
from typing import Any

from ...common.messages import warn
from ...serving.parameters import Setting
from .joining import handler_source

PINNED_TRANSFORMERS = "4.51.3"  # by huggingface-inference-toolkit 0.5.6


def runs_on_pinned(architecture: str) -> bool:
    return architecture in Path(__file__).with_name("endpoint_architectures.txt").read_text().split()


class ProfileDeployment:
    defaults_from = "the profile"

    def __init__(self, identity: dict[str, Any], transformers: str) -> None:
        self.identity, self.transformers = identity, transformers

    def knows(self, setting: Setting) -> bool:
        return True

    def stage(self, setting: Setting, staged: Path, folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
        identity = self.identity
        (staged / "handler.py").write_text(handler_source(), encoding="utf-8")
        needs = [f"transformers>={PINNED_TRANSFORMERS}", "accelerate", *["peft"] * identity["adapter"]]
        if not runs_on_pinned(identity["architecture"]) and not identity["trust_remote_code"]:
            needs[0] = f"transformers>={self.transformers}"
            warn(
                f"The endpoint's transformers {PINNED_TRANSFORMERS} does not know {identity['architecture']} models, "
                f"so requirements.txt asks for {needs[0]}. Inference toolkit 0.5.6 does not start under "
                "transformers 5: deploy on an image that does, and run `grugkit check` there."
            )
        (staged / "requirements.txt").write_text("\n".join(needs) + "\n")
        return {}, {}
