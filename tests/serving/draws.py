"""Seeded draws of profiles and requests, through public names alone.

Run with an earlier release on the path, as `draws.py FOLDER COUNT`, it writes that release's exports of them there.
"""

import json
import random
import sys
import warnings
from pathlib import Path

import tiny

import grugkit as gk

ROWS = [{"input": "Hi", "topic": "t"}]
USER = {"role": "user", "content": "Hi"}
SYSTEM = {"role": "system", "content": "S"}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]}
FIELDS = {
    "template": ["Q: {input}\nA:", "{{{topic}}} {input}:"],
    "system": ["Be brief.", ""],
    "shots": [[{"input": "a", "topic": "t", "reference": "b"}]],
    "nearest_shots": [2],
    "chat": [False],
    "chat_options": [{"a": 1}],
    "add_special_tokens": [False],
    "strip_input": [True],
    "strip_output": [True],
    "max_input_tokens": [90],
    "context": [120],
    "shorten": ["end", "middle"],
    "locked": [{"do_sample": False}, {"top_k": 3}],
    "clamps": [{"max_new_tokens": (2, 5)}, {"temperature": (0, 2)}],
    "eos_token_id": ["tokenizer"],
    "stop": [["e"], ["a", "C"]],
    "top_level": [["messages", "temperature"]],
    "input_alias": ["article"],
    "aliases": [{"max_tokens": "max_new_tokens"}],
    "temperature_samples": [False],
    "limits": [{"batch": 1}, {"num_beams": 2}],
    "reply": [{"a": "answer", "t": "think", "n": "new_tokens", "r": "requested_new_tokens", "f": "full_text"}],
    "reply_in_list": [False],
    "batch_key": ["results"],
    "think_tags": [[":", "b"]],
}
SETTINGS = [
    {},
    {"num_beams": 2, "length_penalty": 2},
    {"temperature": 1.3, "top_k": 8},
    {"temperature": 1.0, "candidates": 2, "select": "vote"},
    {"presence_penalty": 1.0},
    {"stop_strings": ["a"]},
    {"suppress_tokens": [40, 41]},
    {"json_schema": {"enum": ["a b", 12]}},
    {"thinking_budget": 1},
    {"choices": ["x", "xy", "z"]},
]
INPUTS = [
    *("Hi", " a b ", "<bos>x", "x" * 150, "", 7, ["a", "b"], {"text": "Hi"}, {"input": "Hi", "topic": "t"}),
    *([USER], [SYSTEM, SYSTEM, USER], {"messages": [USER, CALL, USER], "topic": "t"}, [[USER], "a"]),
    *({"messages": [USER], "tools": [{"name": "f"}]}, [{"role": "user", "content": [{"type": "text", "text": "a"}]}]),
]
BAD_INPUTS = [None, [], True, {}, [None], "\ud800", [{"role": "user"}], {"messages": "x"}, {"text": "a", "tools": 1}]
PARAMETERS = {
    "temperature": [0, ".7", 2, 1e-6, -1, "hot"],
    "do_sample": [True, "yes", "false", False, "perhaps"],
    "max_new_tokens": ["08", 1, 3.0, 0, 2.5, None],
    "max_tokens": [3, 0],
    "max_length": [40, False],
    "num_beams": [2, 3, 65],
    "early_stopping": ["never", 1],
    "top_p": [0.5, 1.5],
    "typical_p": [0.95],
    "repetition_penalty": [1.5, 0, float("nan")],
    "stop": [["a", "e"], "C", [], [1]],
    "presence_penalty": [0, 1],
    "candidates": [1, 2],
    "select": ["vote", "vote_number", "best", [1]],
    "thinking_budget": [0],
    "suppress_tokens": [[30], []],
    "return_full_text": [True, False, "false"],
    "generate_parameters": [{"max_new_tokens": 2}, 1],
    "grammar": [{"type": "json"}, None],
    "nobody_defines_this": [1],
}


def draw_model(rng, folders):
    """None if the draw is one that a profile or a tokenizer refuses."""
    fields = {name: rng.choice(FIELDS[name]) for name in rng.sample(list(FIELDS), rng.choice([0, 1, 3, 5, 9]))}
    if "nearest_shots" in fields:
        fields["pool"] = [{"input": text, "topic": "t", "reference": "r"} for text in ("a c", "b c", "Hi you", "x a")]
    try:
        return gk.load(
            rng.choice(folders), gk.Profile(defaults={"max_new_tokens": 5, **rng.choice(SETTINGS)}, **fields)
        )
    except ValueError:
        return None


def draw_request(rng):
    names = rng.sample(list(PARAMETERS), rng.choice([0, 0, 1, 1, 2, 3]))
    request = {"inputs": rng.choice(INPUTS if rng.random() < 0.85 else BAD_INPUTS)}
    request["parameters"] = {"seed": 3, **{name: rng.choice(PARAMETERS[name]) for name in names}}
    beside = [{"stream": True}, {"stream": False}, {"messages": [USER]}, {"temperature": 0}, {"article": "A"}]
    return request | rng.choice([*beside, *[{}] * 12])


def outcome(serve, request):
    try:
        return serve(json.loads(json.dumps(request)))
    except ValueError as error:
        return str(error)


def save_models(root):
    without_tools = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    return [
        tiny.save(root / "tools"),
        tiny.save(root / "chat", chat=without_tools),
        tiny.save(root / "text", "gpt2", chat=None),
        tiny.save(root / "t5", "t5", chat=None),
    ]


def export_draws(models, folder, count):
    """Exports of the built-in profiles and of drawn ones, each with its defaults, in numbered folders."""
    rng = random.Random(0)
    own = dict.fromkeys(("eos_token_id", "pad_token_id", "bos_token_id", "loader", "weights"))
    short = [each.replace(**own, defaults=each.defaults | {"max_new_tokens": 5}) for each in gk.PROFILES.values()]
    loaded = [gk.load(models[0], profile) for profile in short] + [draw_model(rng, models) for _ in range(count)]
    for number, model in enumerate(filter(None, loaded)):
        if model.profile.think_tags and "reply" not in model.profile.to_dict():  # releases differ in the usual one
            model = model.with_profile(model.profile.replace(reply={"generated_text": "text", "think": "think"}))
        results = gk.sweep(model, ROWS, [], metric=tiny.letters, holdout=0, store=None, progress=False)
        results.export(folder / str(number), handler="full" if number % 3 == 2 else "plain")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    root = Path(sys.argv[1])
    export_draws(save_models(root), root / "earlier", int(sys.argv[2]))
