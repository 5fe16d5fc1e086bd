"""Finding a model's files, also on a Hub that has a bad day."""

import hashlib
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import tiny
from handling import exported, served

import grugkit as gk

# Prints, for each repository, whether it is found to hold an adapter, or the error.
FIND = """
import json, sys, time
from grugkit.backends import checkpoint
time.sleep = lambda seconds: None  # between retries
def outcome(name):
    try:
        return checkpoint.find_weights(checkpoint.find_place(name), None)[1]
    except OSError as error:
        return str(error)
print(json.dumps([outcome(name) for name in sys.argv[1:]]))
"""


class Hub(http.server.BaseHTTPRequestHandler):
    """The repository `a/429` answers so for its adapter's config."""

    def do_HEAD(self):
        _, _, name, *_, file = self.path.split("/")
        self.body = json.dumps({"base_model_name_or_path": "a/404"}).encode()
        self.send_response(status := int(name) if file == "adapter_config.json" else 200)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha1(self.body).hexdigest())
        self.send_header("Content-Length", len(self.body))
        if status == 404 and "mirror" not in self.path:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *_):
        pass


def test_a_hub_that_does_not_answer_is_not_taken_for_a_missing_adapter(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "PATH": os.defpath,
        }
        command = [sys.executable, "-c", FIND, "a/200", "a/404", "mirror/404", "a/429", "a/503"]
        found = subprocess.check_output(command, env=environment, text=True)
        hub.shutdown()
    adapter, none, mirrored, busy, down = json.loads(found.splitlines()[-1])
    assert (adapter, none, mirrored) == (True, False, False)
    assert "429 " in busy and "503 " in down and all("adapter_config.json" in text for text in (busy, down))


def test_a_chat_template_that_only_the_processor_has_is_used(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "m")
    (folder / "chat_template.jinja").unlink()
    assert gk.load(folder).prompt("Hi") == "Hi"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHAT}))
    model = gk.load(folder)
    assert model.prompt("Hi") == "<bos><|user|>Hi<|end|><|assistant|>"
    assert served(exported(model))({"inputs": "Hi"}) == [{"generated_text": model.generate("Hi")}]
