"""The built-in profiles. Each stands in for one public Inference Endpoints handler, and is data only."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType

from .common.messages import suggestion
from .formats import read_config
from .profiles.profile import Profile
from .serving.handler_features.few_shot import POOL_NAME

# Not Gemma 4's stock template: the model was trained with these markers, and with a system turn even when empty.
DRIVETHRU_TURNS = (
    "<bos><start_of_turn>system\n"
    "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join('\\n') }}<end_of_turn>\n"
    "{% for message in messages if message.role != 'system' %}"
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else message.role }}\n"
    "{{ message.content }}<end_of_turn>\n"
    "{% endfor %}"
    "{{ '<start_of_turn>model\\n' }}"
)

PROFILES: Mapping[str, Profile] = MappingProxyType(
    {
        "grug": Profile(
            model="ProCreations/grug-27b",
            loader="AutoModelForImageTextToText",
            attention="sdpa",
            chat=True,
            shorten="end",
            defaults={"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 20, "max_new_tokens": 1024},
            clamps={"max_new_tokens": (1, 8192), "temperature": (0, None)},
            think_tags=("<think>", "</think>"),
            reply={"generated_text": "text", "think": "think", "answer": "answer"},
        ),
        "drivethru": Profile(
            model="ibys/gemma-4-e2b-drivethru-merged",
            loader="Gemma4ForCausalLM",
            chat=False,
            chat_template=DRIVETHRU_TURNS,
            shorten="middle",
            defaults={"do_sample": True, "temperature": 0.2, "max_new_tokens": 120},
            clamps={"temperature": (0, None)},
            stop=("<end_of_turn>",),
            top_level=("messages", "max_tokens", "max_new_tokens", "temperature"),
            aliases={"max_tokens": "max_new_tokens"},
            strip_output=True,
        ),
        "atmic": Profile(
            model="SriRamanaAtmic/AtmicIntelv1",
            loader="AutoModelForCausalLM",
            attention="eager",
            chat=False,
            accepts=("text",),
            add_special_tokens=False,
            max_input_tokens=3500,
            context=4096,
            shorten="middle",
            use_generation_config=False,
            eos_token_id=32007,
            pad_token_id=32000,
            bos_token_id=1,
            defaults={"max_new_tokens": 350, "repetition_penalty": 1.15},
            locked={"do_sample": False, "num_beams": 1, "no_repeat_ngram_size": 0},
        ),
        "mongolian": Profile(
            loader="AutoModelForCausalLM",
            template="### Даалгавар:\nДараах бичвэрийг хураангуйлж бич.\n\n### Бичвэр:\n{input}\n\n### Хураангуй:\n",
            chat=False,
            accepts=("text",),
            add_special_tokens=False,
            strip_input=True,
            shorten="end",
            eos_token_id="tokenizer",
            defaults={
                "max_new_tokens": 160,
                "num_beams": 4,
                "early_stopping": True,
                "do_sample": False,
                "no_repeat_ngram_size": 3,
                "length_penalty": 1.0,
                "temperature": 1.0,
                "top_p": 1.0,
                "top_k": 50,
            },
            clamps={"max_new_tokens": (1, 512)},
            temperature_samples=False,
            input_alias="article",
            reply={
                "summary_text": "text",
                "used_new_tokens": "new_tokens",
                "requested_new_tokens": "requested_new_tokens",
                "full_text": "full_text",
            },
            reply_in_list=False,
            batch_key="results",
            strip_output=True,
        ),
        "safety": Profile(
            model="Resilient-Coders/QnA-Safety-llama",
            weights="meta-llama/Meta-Llama-3.1-8B-Instruct",
            loader="AutoModelForCausalLM",
            chat=True,
            shorten="end",
            accepts=("messages",),
            top_level=("messages",),
            eos_token_id="tokenizer",
            defaults={"max_new_tokens": 256, "do_sample": False, "temperature": 0.7, "top_p": 0.9},
            temperature_samples=False,
            reply_in_list=False,
        ),
    }
)


def as_profile(profile: Profile | str | os.PathLike | None) -> Profile:
    """A profile from itself, a built-in's name, or the path of a handler config or of its folder."""
    if profile is None:
        return Profile()
    if isinstance(profile, Profile):
        return profile
    if not isinstance(profile, str | os.PathLike):
        raise TypeError(f"profile must be a Profile, a built-in's name or a config's path, got {profile!r:.80}")
    if isinstance(profile, str) and profile in PROFILES:
        return PROFILES[profile]
    if not Path(profile).exists():
        raise ValueError(
            f"profile {str(profile)!r} is neither a handler config nor one of {', '.join(PROFILES)}"
            + suggestion(profile, PROFILES)
        )
    fields = read_config(profile)["profile"]
    if fields.get("nearest_shots"):
        folder = Path(profile) if Path(profile).is_dir() else Path(profile).parent
        fields["pool"] = json.loads((folder / POOL_NAME).read_bytes())
    return Profile.from_dict(fields)
