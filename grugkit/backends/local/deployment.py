"""The export of a model under a profile: grugkit's own handler, and what it needs installed."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from ...common.messages import warn
from ...serving.parameters import AROUND_GENERATE, Setting
from ...serving.penalties import PENALTIES
from ...serving.profile import Profile
from ...space import PROMPT_AXES
from .joining import handler_source

PINNED_TRANSFORMERS = "4.51.3"  # by huggingface-inference-toolkit 0.5.6
LLGUIDANCE = "llguidance>=1.7"
NEWER_TORCH = "torch>=2.6"  # the toolkit has 2.5.1, which transformers 5 does not use
# What each `quant_method` imports under the pinned transformers, as far as that installs beside the pinned torch.
QUANTISERS = {
    "aqlm": ["aqlm"],
    "bitnet": [],
    "bitsandbytes": ["bitsandbytes>=0.46.1,<0.51"],
    "eetq": ["eetq"],
    "fbgemm_fp8": ["fbgemm-gpu"],
    "higgs": ["flute-kernel", "fast-hadamard-transform"],
    "hqq": ["hqq"],
    "quanto": ["optimum-quanto"],
    "quark": ["amd-quark"],
    "spqr": ["spqr-quant"],
    "torchao": ["torchao"],
    "vptq": ["vptq"],
}
# The same under transformers 5, where that differs. A method that is only here needs that version.
NEWER_QUANTISERS = {
    "awq": ["gptqmodel"],
    "bitsandbytes": ["bitsandbytes>=0.46.1"],
    "compressed-tensors": ["compressed-tensors>=0.15"],
    "fp8": ["kernels"],
    "gptq": ["optimum", "gptqmodel"],
    "mxfp4": ["kernels", "triton>=3.4"],
}


def known_to_pinned(kind: str) -> set[str]:
    """The "architectures" or the "parameters" that the pinned transformers has."""
    return set(Path(__file__).with_name(f"endpoint_{kind}.txt").read_text().split())


def unlike_pinned(setting: Setting, inactive: Collection[str] = ()) -> list[str]:
    """How the pinned transformers would treat this setting differently, or the other parameters that a config names."""
    reasons = []
    lacking = sorted(
        {*setting, *inactive} - known_to_pinned("parameters") - {*PENALTIES, *AROUND_GENERATE, *PROMPT_AXES}
    )
    if lacking:
        reasons.append(f"has no {', '.join(lacking)}")
    if setting["do_sample"] and setting["num_beams"] > 1:
        reasons.append("samples beams differently")
    return reasons


def with_measured_attention(profile: Profile, description: dict[str, Any]) -> Profile:
    """Gemma 2's soft cap applies only in eager attention, which is the default in some versions of transformers."""
    if description["model"]["architecture"] == "gemma2" and description.get("attention") == "eager":
        return profile.replace(attention="eager")
    return profile


def quantiser_of(config: Any) -> str | None:
    found = getattr(config, "quantization_config", None)
    if not found:
        return None
    values = found if isinstance(found, dict) else found.to_dict()
    method = values.get("quant_method", "bitsandbytes")  # its early files name no method
    return getattr(method, "value", method)


class ProfileDeployment:
    defaults_from = "the profile"

    def __init__(self, description: dict[str, Any], defaults: Setting, transformers_version: str) -> None:
        self.identity = description["model"]
        self.profile = description["profile"]
        self.stand_in = description.get("stand_in", False)
        self.quantiser = description.get("quantiser")
        self.attention = self.profile["attention"] or description.get("attention")
        self.defaults = defaults
        self.transformers_version = transformers_version

    def knows(self, setting: Setting) -> bool:
        return True

    def stage(self, setting: Setting, staged: Path, folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
        (staged / "handler.py").write_text(handler_source(), encoding="utf-8")
        reasons = self._unlike_pinned(setting)
        version = self.transformers_version if reasons else PINNED_TRANSFORMERS
        needs = [f"transformers>={version}", "accelerate"]
        if self.identity["adapter"]:
            needs.append("peft")
        if setting.get("json_schema") is not None:
            needs.append(LLGUIDANCE)
        packages = QUANTISERS
        if reasons:
            needs.append(NEWER_TORCH)
            packages = QUANTISERS | NEWER_QUANTISERS
        needs += packages.get(self.quantiser or "", [])
        if reasons and not self.stand_in:  # which nobody should deploy
            warn(
                f"The endpoint's transformers {PINNED_TRANSFORMERS} {' and '.join(reasons)}, so requirements.txt asks "
                f"for {needs[0]}. Inference toolkit 0.5.6 does not start under transformers 5: deploy on an image "
                "that does, and run `grugkit check` there."
            )
        (staged / "requirements.txt").write_text("\n".join(needs) + "\n")
        return {}, {}

    def _unlike_pinned(self, setting: Setting) -> list[str]:
        """Why the pinned transformers would not start, or would write other text than was measured."""
        architecture = self.identity["architecture"]
        reasons = []
        if architecture not in known_to_pinned("architectures") and not self.identity["trust_remote_code"]:
            reasons.append(f"does not know {architecture} models")
        if self.quantiser in NEWER_QUANTISERS.keys() - QUANTISERS.keys():
            reasons.append(f"does not load {self.quantiser} weights with the packages that were measured")
        elif self.quantiser and self.quantiser not in QUANTISERS:
            reasons.append(f"cannot load {self.quantiser} weights (add that quantiser's packages yourself)")
        if architecture == "gemma2" and not self.attention:  # runs of the first two releases do not say
            reasons.append("may differ in Gemma 2's soft cap (tune with attention='eager' to run alike on both)")
        return reasons + unlike_pinned(setting, {*self.defaults, *self.profile["aliases"].values()})
