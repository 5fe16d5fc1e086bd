"""Sweeps and exports on a real llama.cpp and a real Ollama, on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import httpx2
import pytest
import tiny
from peers import write_gguf

import grugkit as gk

pytestmark = pytest.mark.filterwarnings("ignore")
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server, as from conda-forge")
needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama, as from conda-forge")
NO_THOUGHT = "<think>\n\n</think>\n\n"
THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
THINKS = tiny.CHAT.replace("{{ m.content }}", THOUGHT + "{{ m.content }}")
THINKS += "{% if enable_thinking is defined and not enable_thinking %}" + NO_THOUGHT + "{% endif %}"
THINKS_IN_GO = (
    "{{ range .Messages }}<|{{ .Role }}|>{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}<|end|>"
    "{{ end }}<|assistant|>{{ if and .IsThinkSet (not .Think) }}" + NO_THOUGHT + "{{ end }}"
)
OFF = {"chat_options": [{"enable_thinking": False}]}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextlib.contextmanager
def running(command, port, route, environment=None):
    url = f"http://127.0.0.1:{port}"
    with open("server.log", "w") as log, subprocess.Popen(command, stdout=log, stderr=log, env=environment) as server:
        try:
            while server.poll() is None:
                time.sleep(0.1)
                with contextlib.suppress(httpx2.TransportError):
                    if httpx2.get(url + route, trust_env=False).is_success:
                        break
            assert server.poll() is None, Path("server.log").read_text()
            yield url
        finally:
            server.terminate()


def llama_server(*command):
    port = free_port()
    flags = f"-m model.gguf --host 127.0.0.1 --port {port} --offline --no-webui -np 1 -t 1 -c 1024".split()
    return running([*command, *flags], port, "/health")


def post(url, body):
    return httpx2.post(url, json=body, trust_env=False, timeout=120).json()


def sweep(model, space, **options):
    return gk.sweep(model, [{"input": "Hi"}], space, metric=tiny.letters, holdout=0, progress=False, **options)


@pytest.fixture
def thinker():
    """A tiny model whose chat template can switch thinking off, also as a GGUF file that recommends a temperature."""
    folder = tiny.save(Path("m"), chat=THINKS, hidden_size=128)
    model = gk.load(folder, gk.Profile(defaults={"temperature": 0, "max_new_tokens": 8}), device="cpu")
    write_gguf(model.model, model.tokenizer, Path("model.gguf"), temperature=0.6)
    return model


@needs_llama_cpp
def test_llama_cpp_tells_its_baseline_and_takes_choices_with_thinking_off(thinker):
    with llama_server("llama-server", "--top-k", "7") as url:
        baseline = gk.connect(url, kind="llama.cpp").resolver.setting({})
        assert baseline.items() >= {"temperature": 0.6, "top_k": 7}.items()
        server = gk.connect(f"{url}/v1", kind="llama.cpp", profile=thinker.profile)
        outputs = sweep(server, OFF | {"choices": [["yes", "no"]]}).outputs["output"]
    assert outputs[1] in ("yes", "no")


@needs_llama_cpp
def test_the_script_starts_llama_cpp_with_thinking_off(thinker):
    results = sweep(thinker, OFF, target="llama.cpp")
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    for setting in (0, 1):
        with llama_server("sh", results.export("out", setting=setting) / "serve.sh") as url:
            assert post(f"{url}/apply-template", body)["prompt"].endswith(NO_THOUGHT) == bool(setting)


@needs_ollama
def test_ollama_takes_a_name_without_its_tag_and_switches_thinking_off(thinker, tmp_path):
    folder = sweep(thinker, OFF, target="ollama").export(".", setting=1)
    with open(folder / "Modelfile", "a") as modelfile:
        modelfile.write(f'TEMPLATE """{THINKS_IN_GO}"""\n')
    port = free_port()
    own = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(tmp_path)}
    with running(["ollama", "serve"], port, "/api/version", os.environ | own) as url:
        subprocess.run(["ollama", "create", "tiny"], env=os.environ | own, check=True, capture_output=True)

        def prompt_of(request):
            reply = post(url + request["path"], request["body"] | {"model": "tiny", "_debug_render_only": True})
            return reply["_debug_info"]["rendered_template"]

        assert prompt_of(json.loads((folder / "request.json").read_text())).endswith(NO_THOUGHT)
        server = gk.connect(url, kind="openai", model="tiny", profile=thinker.profile)
        assert server.identity.name == "tiny:latest"
        results = sweep(server, OFF)
        for setting in (0, 1):
            request = json.loads((results.export("out", setting=setting) / "request.json").read_text())
            assert prompt_of(request).endswith(NO_THOUGHT) == bool(setting)


@pytest.mark.hub
@needs_llama_cpp
def test_tuned_on_the_tree_confirmed_on_llama_cpp_and_served_by_its_flags():
    model = gk.load(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        gk.Profile(defaults={"temperature": 1.5, "max_new_tokens": 6}),
        device="cpu",
    )
    write_gguf(model.model, model.tokenizer, Path("model.gguf"))
    examples, greedy = gk.read_examples("atmic")[:12], {"temperature": 0, "repetition_penalty": 1.3}
    results = gk.sweep(
        model,
        examples,
        {"temperature": [0], "repetition_penalty": [1.0, 1.3]},
        metric="rougeL",
        holdout=0.5,
        target="llama.cpp",
    )
    results.confirm(greedy)
    with llama_server("llama-server") as url, gk.connect(url, kind="llama.cpp") as server:
        assert f"Both ran on model.gguf at {url}" in str(results.confirm(greedy, on=server))
        choices = ['say "no"', "café\\", "café\\ au lait", "北京"]
        assert {server.generate("Hi", choices=choices, temperature=2, seed=seed) for seed in range(4)} <= set(choices)
        question = "What is the capital of France?"
        for chat, text in [(None, question), (False, model.prompt(question))]:
            profile = gk.Profile(chat=chat, defaults={"temperature": 0, "max_new_tokens": 30})
            space = [{"stop_strings": [[" is"], ["zebra"]]}, {"max_new_tokens": [2]}]
            ended = gk.sweep(server.with_profile(profile), [{"input": text}], space, metric=tiny.letters, holdout=0)
            assert ended.outputs["finish_reason"].tolist() == ["eos", "stop", "eos", "length"]
    rows = results.outputs.query("split == 'holdout' and repetition_penalty == 1.3")
    confirmed, on_tree = (rows[rows["on"].notna() == served].set_index("id")["output"] for served in (True, False))
    assert len(confirmed) > 3 and (confirmed == on_tree).mean() > 0.5
    with llama_server("sh", results.export("out", setting=greedy) / "serve.sh") as url:
        for id_, text in confirmed.items():
            body = {"messages": [{"role": "user", "content": examples.set_index("id")["input"][id_]}]}
            reply = post(f"{url}/v1/chat/completions", body)
            assert reply["choices"][0]["message"]["content"] == text
