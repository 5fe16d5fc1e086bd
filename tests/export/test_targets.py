"""Exports for servers."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import tiny

import grugkit as gk

pytestmark = pytest.mark.filterwarnings("ignore:.*(calls it|counts the|applies it|leaves a stop)")
TUNED = {"temperature": 0.5, "top_k": 20, "repetition_penalty": 1.2, "presence_penalty": 0.3, "stop_strings": ["$(x)"]}
SYSTEM = "Be brief.\nPARAMETER temperature 9"


def sweep(model, space, **options):
    return gk.sweep(model, [{"input": "Hi"}], space, metric=tiny.letters, holdout=0, progress=False, **options)


@pytest.fixture
def export(model):
    def to(target, system=SYSTEM):
        prompted = model.with_profile(model.profile.replace(template="Say {input}", system=system))
        sweep(prompted, {name: [value] for name, value in TUNED.items()}, target=target)
        folder = gk.Results.open().export("an export", setting=1)
        config, request = (json.loads((folder / name).read_text()) for name in ("tuning.json", "request.json"))
        assert config["evidence"]["setting"].items() >= TUNED.items() and not (folder / "handler.py").exists()
        assert request["body"].pop("messages") == [
            {"role": "system", "content": system},
            {"role": "user", "content": "Say {input}"},
        ]
        return folder, request

    return to


def arguments_of(script, program):
    """What the script really passes to its program."""
    Path(program).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    Path(program).chmod(0o755)
    environment = {**os.environ, "PATH": f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(
        ["sh", script, "my model"], env=environment, capture_output=True, text=True
    ).stdout.splitlines()


@pytest.mark.parametrize("target", ["vllm", "llama.cpp", "ollama"])
def test_what_a_target_cannot_serve_is_refused_and_left_out_of_the_default_space(model, target):
    for name, value in {"num_beams": 2, "no_repeat_ngram_size": 3, "bad_words_ids": [[9]]}.items():
        with pytest.raises(ValueError, match=f"cannot serve {name}="):
            sweep(model, {name: [value]}, target=target)
    with pytest.raises(ValueError, match="the baseline has it"):
        sweep(model, None, target=target, baseline={"num_beams": 2})
    with pytest.raises(ValueError, match="cannot serve num_beams"):
        sweep(model, {"num_beams": [2]}).export("out", setting=1, target=target)
    table = sweep(model, None, target=target).table
    assert set(table["num_beams"]) == {1} and len(table) == 9 and not Path("out").exists()


def test_vllm(export, capsys):
    folder, request = export("vllm")
    defaults = {"temperature": 0.5, "top_k": 20, "top_p": 1, "min_p": 0, "repetition_penalty": 1.2, "max_new_tokens": 8}
    assert json.loads((folder / "generation_config.json").read_text()) == {
        "do_sample": True,
        "eos_token_id": [2, 7],
        "presence_penalty": 0.3,
        "frequency_penalty": 0,
        **defaults,
    }
    assert arguments_of(folder / "serve.sh", "vllm") == ["serve", "my model", "--generation-config", "an export"]
    assert request["body"].items() >= {"presence_penalty": 0.3, "stop": ["$(x)"], "max_tokens": 8}.items()
    said = capsys.readouterr().err
    assert "no default for stop_strings or the prompt" in said and "Only recent versions of vLLM" in said


@pytest.mark.parametrize(
    ("tags", "tools", "asked_for"),
    [
        (["<think>", "</think>"], None, ["--reasoning-parser"]),
        ([], [{"type": "function", "function": {"name": "add"}}], ["--enable-auto-tool-choice", "--tool-call-parser"]),
        ([], None, []),
    ],
)
def test_the_script_asks_for_the_parsers_that_reasoning_and_tools_need(model, tags, tools, asked_for):
    prompted = model.with_profile(model.profile.replace(think_tags=tags))
    gk.sweep(prompted, [{"input": "Hi", "tools": tools}], [], metric=tiny.letters, holdout=0)
    script = (gk.Results.open().export("vllm out", target="vllm") / "serve.sh").read_text()
    assert re.findall(r"--[\w-]*(?:parser|choice)", script) == asked_for
    flags = arguments_of(gk.Results.open().export("llama out", target="llama.cpp") / "serve.sh", "llama-server")
    assert ("--jinja" in flags) == bool(asked_for)


def test_a_model_in_memory_is_saved_under_the_tuned_generation_config():
    model = gk.load((tiny.model(), tiny.tokenizer()), gk.Profile(defaults={"max_new_tokens": 3}))
    folder = sweep(model, {}, target="vllm").export("out")
    assert json.loads((folder / "generation_config.json").read_text())["max_new_tokens"] == 3
    assert (folder / "model.safetensors").exists()


def test_llama_cpp(export):
    folder, request = export("llama.cpp")
    model, *flags = arguments_of(folder / "serve.sh", "llama-server")
    assert model == "my model" and " ".join(flags) == (
        "--temp 0.5 --top-p 1.0 --top-k 20 --min-p 0.0 --repeat-penalty 1.2 --presence-penalty 0.3 "
        "--frequency-penalty 0.0 --n-predict 8 --repeat-last-n 262144 "
        "--samplers penalties;temperature;top_k;top_p;min_p"
    )
    assert request["path"] == "/v1/chat/completions" and request["body"]["repeat_penalty"] == 1.2


@pytest.mark.parametrize(
    ("target", "program", "flag"),
    [("vllm", "vllm", "--default-chat-template-kwargs"), ("llama.cpp", "llama-server", "--chat-template-kwargs")],
)
@pytest.mark.filterwarnings("ignore:No chat template reads")
def test_the_script_starts_its_server_with_thinking_off(model, target, program, flag):
    results = sweep(model, {"chat_options": [{"enable_thinking": False}]}, target=target)
    flags = arguments_of(results.export("out", setting=1) / "serve.sh", program)
    assert json.loads(flags[flags.index(flag) + 1]) == {"enable_thinking": False}


def test_ollama(export):
    export("llama.cpp")
    folder, request = export("ollama")
    text = (folder / "Modelfile").read_text()
    for line in (
        "temperature 0.5",
        "top_p 1.0",
        "repeat_penalty 1.2",
        "repeat_last_n 32768",
        "num_predict 8",
        'stop """$(x)"""',
    ):
        assert f"PARAMETER {line}\n" in text
    assert text.endswith(f'SYSTEM """{SYSTEM}"""\n') and not (folder / "serve.sh").exists()
    assert request["path"] == "/api/chat" and request["body"]["options"]["top_k"] == 20
    with pytest.warns(UserWarning, match="cannot quote"):
        assert "ADAPTER" not in (export("ollama", 'a"""\nADAPTER x')[0] / "Modelfile").read_text()
