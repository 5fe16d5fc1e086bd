"""What an exported handler needs installed, and where the endpoint's own transformers would not do."""

from collections.abc import Collection
from pathlib import Path

from ..common.messages import warn
from ..evidence.run import Run
from ..profiles.parameters import AROUND_GENERATE
from ..profiles.profile import Profile
from ..serving.handler import Setting
from ..serving.handler_features.penalties import PENALTIES
from ..space import PROMPT_AXES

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


def requirements(run: Run, setting: Setting, profile: Profile) -> list[str]:
    identity = run.identity
    quantiser = run.description.quantiser
    reasons = []  # why the pinned transformers would not start, or would write other text than was measured
    if identity.architecture not in known_to_pinned("architectures") and not identity.trust_remote_code:
        reasons.append(f"does not know {identity.architecture} models")
    if quantiser in NEWER_QUANTISERS.keys() - QUANTISERS.keys():
        reasons.append(f"does not load {quantiser} weights with the packages that were measured")
    elif quantiser and quantiser not in QUANTISERS:
        reasons.append(f"cannot load {quantiser} weights (add that quantiser's packages yourself)")
    if identity.architecture == "gemma2" and not (profile.attention or run.description.attention):
        reasons.append("may differ in Gemma 2's soft cap (tune with attention='eager' to run alike on both)")
    reasons += unlike_pinned(setting, {*profile.defaults, *profile.aliases.values()})

    needs = [f"transformers>={run.versions['transformers'] if reasons else PINNED_TRANSFORMERS}", "accelerate"]
    if identity.adapter:
        needs.append("peft")
    if setting.get("json_schema") is not None:
        needs.append(LLGUIDANCE)
    if not reasons:
        return needs + QUANTISERS.get(quantiser or "", [])
    if not run.description.stand_in:  # which nobody should deploy
        warn(
            f"The endpoint's transformers {PINNED_TRANSFORMERS} {' and '.join(reasons)}, so requirements.txt asks for "
            f"{needs[0]}. Inference toolkit 0.5.6 does not start under transformers 5: deploy on an image with "
            "hf-serve, and run `grugkit check` there."
        )
    return [*needs, NEWER_TORCH, *(QUANTISERS | NEWER_QUANTISERS).get(quantiser or "", [])]
