"""An export over HTTP on loopback, under Hugging Face's hf-serve and with its own client."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import httpx2
import pytest
import tiny
from conftest import ROOT, installed_apart
from handling import exported
from huggingface_hub import InferenceClient

pytestmark = pytest.mark.hub
PROMPT = "<bos><|user|>Hi<|end|><|assistant|>"
START = """
import reprlib, sys, types
sys.modules["magic"] = types.ModuleType("magic")  # wants libmagic, and reads only uploaded files
if sys.version_info < (3, 12):  # hf-serve 0.2.0 passes it keywords that came with 3.12
    reprlib.Repr.__init__ = lambda self, plain=reprlib.Repr.__init__, **options: plain(self)
sys.modules["grugkit"] = None
from hf_serve.cli import main
main()
"""


@contextlib.contextmanager
def hf_serve(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--host", "127.0.0.1", "--port", str(port), "--model-dir", folder, "--task", "custom"]
    environment = {"PYTHONPATH": str(installed_apart("hf-serve", "hf-serve==0.2.0")), "TRUST_REMOTE_CODE": "1"}
    environment |= {"HF_HUB_OFFLINE": "1", "OTEL_SDK_DISABLED": "true"}
    log = folder.parent / "log"
    with log.open("w") as stream:
        command = [sys.executable, "-c", START, *flags]
        server = subprocess.Popen(command, env=os.environ | environment, cwd=os.sep, stdout=stream, stderr=stream)
    try:
        while "Uvicorn running" not in log.read_text():
            assert server.poll() is None, log.read_text()
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


def test_an_export_with_features_answers_the_inference_client(model):
    reply = {"generated_text": "text", "summary_text": "text"}
    labelling = model.with_profile(model.profile.replace(choices=["x", "y"], reply=reply, shorten="end"))
    with hf_serve(exported(labelling)) as url:
        client = InferenceClient(url, token="unused")
        assert client.text_generation("Hi") == labelling.generate("Hi")
        assert client.summarization("Hi").summary_text == labelling.generate("Hi")


def test_an_export_without_features_answers_what_the_inference_client_sends(model, llama):
    def written(**setting):
        return tiny.text_of(llama, PROMPT, 3, **{"max_new_tokens": 8, **setting})

    with hf_serve(exported(model.with_profile(model.profile.replace(limits={"batch": 1})))) as url:
        client = InferenceClient(url, token="unused")
        assert client.text_generation("Hi") == written()
        assert client.text_generation("Hi", temperature=1.5, seed=3) == written(do_sample=True, temperature=1.5)
        assert client.text_generation("Hi", stop=[written()[2]]) == written()[:3]
        assert client.summarization("Hi", generate_parameters={}).summary_text == written()
        assert client.translation("Hi", generate_parameters={}).translation_text == written()
        shorter = {"generate_parameters": {"max_new_tokens": 3, "num_beams": 2}}
        assert client.summarization("Hi", **shorter).summary_text == written(**shorter["generate_parameters"])
        assert client.translation("Hi", **shorter).translation_text == written(**shorter["generate_parameters"])

        for options in ({"stream": True}, {"truncate": 5}, {"return_full_text": True}):
            with pytest.raises(OSError) as refusal:
                client.text_generation("Hi", **options)
            assert refusal.value.response.status_code == 400
            assert f"cannot serve {[*options][0]}" in refusal.value.response.text

        assert httpx2.post(f"{url}/v1/chat/completions", json={}, trust_env=False).status_code == 404
        manual = " ".join((ROOT / "docs" / "deploying.md").read_text().split())
        assert "no `/v1/chat/completions`" in manual and 'target="vllm"' in manual
