"""For the notebooks: a built-in profile's real model where the GPUs can hold it, and a small stand-in elsewhere."""

from typing import Any, NamedTuple

from .backends.local import loading
from .backends.local.backend import LocalBackend
from .builtin_profiles import PROFILES
from .common import markup
from .common.messages import in_notebook, say
from .decoding import hardware
from .model import Model, load

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"


class StandIn(NamedTuple):
    real_gb: int  # free GPU memory that the real model wants
    model: str
    max_new_tokens: int
    changes: dict[str, Any]


STAND_INS = {
    "grug": StandIn(60, GRANITE, 128, {"loader": None}),
    "drivethru": StandIn(13, GRANITE, 40, {"loader": None, "chat_template": None}),
    "atmic": StandIn(10, SMOL, 48, {"eos_token_id": None, "pad_token_id": None, "stop": "<|"}),
    "mongolian": StandIn(2, "distilbert/distilgpt2", 48, {}),
    "safety": StandIn(19, SMOL, 48, {"weights": None}),
}


def load_or_stand_in(name: str, model: str | None = None) -> Model:
    """The profile `name` on `model`. With no `model`: on its real one if that fits, else on a stand-in, and says so."""
    profile = PROFILES[name]
    if model is not None:
        return load(model, profile)
    stand_in = STAND_INS[name]
    free = sum(hardware.free_on_each_gpu()) / 1e9
    if profile.model and free >= stand_in.real_gb:
        return load(profile.model, profile)
    why = "No model was named"
    if profile.model:
        why = f"{profile.model} needs {stand_in.real_gb} GB of GPU memory, and {free:.0f} GB is free"
    _announce(
        f"{why}, so this runs {stand_in.model} with at most "
        f"{stand_in.max_new_tokens} new tokens. Its scores say nothing about the real model: do not deploy its export."
    )
    defaults = {**profile.defaults, "max_new_tokens": stand_in.max_new_tokens}
    profile = profile.replace(defaults=defaults, **stand_in.changes)
    loaded = loading.load(stand_in.model, profile, device=None, dtype=None, revision=None, trust_remote_code=False)
    loaded.stands_in = True
    return Model(LocalBackend(loaded, profile))


def _announce(text: str) -> None:
    from IPython import display

    if not in_notebook():
        say(f"STAND-IN MODEL. {text}")
        return
    style = "border:2px solid #D55E00;background:#D55E0022;padding:0.4em 1em;font-size:115%"
    display.display(display.HTML(f'<div style="{style}">{markup.paragraph(text, lead="Stand-in model.")}</div>'))
