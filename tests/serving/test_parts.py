"""The sweep's code, the plain export and the full export are one handler."""

import ast
import json
import logging
import random

import pytest
import tiny
from conftest import ROOT
from handling import exported, handler_of, served

import grugkit as gk
from grugkit.serving import ALL_PARTS

SERVING = ROOT / "grugkit" / "serving"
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
LACKS_A_PART = ('export it with handler="full"', "no code for tools")


def draw_model(rng, folders):
    """None if the draw is one that a profile or a tokenizer refuses."""
    fields = {name: rng.choice(FIELDS[name]) for name in rng.sample(list(FIELDS), rng.choice([0, 1, 3, 5, 9]))}
    if "nearest_shots" in fields:
        fields["pool"] = [{"input": text, "topic": "t", "reference": "r"} for text in ("a", "b c", "Hi", "x a")]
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


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    with_tools = tiny.save(root / "tools")
    without_tools = tiny.save(root / "chat", chat="{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}")
    return [
        with_tools,
        without_tools,
        tiny.save(root / "text", "gpt2", chat=None),
        tiny.save(root / "t5", "t5", chat=None),
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(4))
def test_all_three_give_the_same_reply_or_the_same_refusal(seed, folders, caplog):
    caplog.set_level(logging.ERROR)
    rng = random.Random(seed)
    replies = refusals = lacking = 0
    for model in filter(None, (draw_model(rng, folders) for _ in range(12))):
        rows = [{"input": "Hi", "topic": "t"}]
        plain, full = (served(exported(model, kind, rows, handler=kind)) for kind in ("plain", "full"))
        own = handler_of(model)
        for request in [draw_request(rng) for _ in range(25)]:
            expected = outcome(own, request)
            assert outcome(full, request) == expected, (model.profile, request)
            got = outcome(plain, request)
            if got != expected:
                assert isinstance(got, str) and any(cause in got for cause in LACKS_A_PART), (model.profile, request)
                lacking += 1
            replies += not isinstance(got, str)
            refusals += isinstance(expected, str)
    assert replies > 50 and refusals > 50 and 0 < lacking < replies


def statements(source):
    body = ast.parse(source).body[1:]
    return [ast.dump(node) for node in body if not isinstance(node, ast.Import | ast.ImportFrom)]


def test_the_full_export_is_every_module_as_it_stands_with_the_parts_in_the_sweeps_order(model):
    folder = exported(model, handler="full")
    source = (folder / "handler.py").read_text()
    modules = [file for file in SERVING.rglob("*.py") if file.stem != "__init__"]
    assert sorted(statements(source)) == sorted(each for file in modules for each in statements(file.read_text()))
    order = [part.__name__ for part in type(served(folder).handler).__mro__[1:]]
    assert order == [part.__name__ for part in type(handler_of(model)).__mro__[1:]] and len(order) > len(ALL_PARTS)

    names = []  # two modules that define one name would work apart, and not in one file
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names.append(ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target))
    assert len(names) == len(set(names))


def test_a_text_profile_exports_the_core_alone_and_lists_and_chats_add_a_part_each(folders):
    profile = gk.Profile(template="Summarize: {input}", system="S", defaults={"temperature": 1, "max_new_tokens": 4})
    with_lists = exported(gk.load(folders[3], profile), "lists")
    assert json.loads((with_lists / "handler_config.json").read_text())["facts"]["parts"] == ["Batches"]
    profile = profile.replace(limits={"batch": 1})
    text = exported(gk.load(folders[3], profile), "text")
    assert (text / "handler.py").read_text() == (SERVING / "core.py").read_text()
    assert {file.name for file in text.iterdir()} == {
        "TUNING.md",
        "handler.py",
        "handler_config.json",
        "requirements.txt",
    }
    chat = exported(gk.load(folders[1], profile), "chat")
    assert json.loads((chat / "handler_config.json").read_text())["facts"]["parts"] == ["Chat"]


@pytest.mark.parametrize(
    "parameters",
    [{"presence_penalty": 1}, {"candidates": 2}, {"thinking_budget": 0}, {"max_length": 30}, {"eos_token_id": 0}],
)
def test_a_part_that_was_left_out_is_refused_by_name(parameters, model):
    reasoning = model.with_profile(model.profile.replace(think_tags=["<t>", "</t>"]))
    request = {"inputs": "Hi", "parameters": parameters}
    with pytest.raises(ValueError, match=f'cannot serve {[*parameters][0]}: .*handler="full"'):
        served(exported(reasoning))(request)
    assert served(exported(reasoning, "full", handler="full"))(request)
