"""A server on loopback with OpenAI's routes and a handler's, in front of a tiny model. It can be told to misbehave."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import tiny

TURN = threading.Lock()  # seeds are global


def openai_refusal(body):
    if not 0 <= body.get("temperature", 1) <= 2:
        return "temperature must be in [0, 2]"
    if len(body.get("stop", ())) > 4:
        return "stop must have at most 4 items"
    for name in ("presence_penalty", "frequency_penalty"):
        if abs(body.get(name, 0)) > 2:
            return f"{name} must be in [-2, 2]"
    format = body.get("response_format", {}).get("json_schema", {})
    if format.get("strict") and format["schema"].get("required", []) != list(format["schema"].get("properties", ())):
        return "Invalid schema for response_format: 'required' must list every key in properties"
    for message in body.get("messages", ()):
        if message["role"] == "tool" and "tool_call_id" not in message:
            return "a tool message needs a tool_call_id"
        for call in message.get("tool_calls", ()):
            if "id" not in call or not isinstance(call["function"]["arguments"], str):
                return "a tool call needs an id, and its arguments as a string"
    return None


def reasoning_model_refusal(body):
    if "max_tokens" in body:
        return "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    if body["max_completion_tokens"] < 16:
        return "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16."
    if body.get("temperature", 1) != 1:
        return "Unsupported value: 'temperature' can only be 1 with this model."
    if body.get("reasoning_effort", "low") not in ("low", "medium", "high"):
        return "Unsupported value: 'reasoning_effort' can be 'low', 'medium' or 'high' with this model."
    for name in ("top_p", "presence_penalty", "frequency_penalty", "stop"):
        if name in body:
            return f"Unsupported parameter: '{name}' is not supported with this model."
    if body["max_completion_tokens"] == 16:
        return "Could not finish the message because max_tokens or model output limit was reached."
    return openai_refusal(body)


def vllm_refusal(body):
    if not 0 < body.get("top_p", 1) <= 1:
        return "top_p must be in (0, 1]"
    if body.get("min_tokens", 0) > body.get("max_tokens", 16):
        return "min_tokens must be at most max_tokens"
    return openai_refusal(body)


def llama_cpp_refusal(body):
    if body.get("repeat_last_n", 64) < 0:
        return "repeat_last_n must be at least 0"
    return None


# Why each kind of server would answer a request with status 400.
REFUSALS = {
    "openai": openai_refusal,
    "reasoning model": reasoning_model_refusal,
    "vllm": vllm_refusal,
    "llama.cpp": llama_cpp_refusal,
}


class Mock(ThreadingHTTPServer):
    def __init__(self, handler=None):
        super().__init__(("127.0.0.1", 0), Reply)
        self.model, self.words, self.handler = tiny.model(), tiny.tokenizer(), handler
        self.url, self.names, self.ignored = f"http://127.0.0.1:{self.server_port}", ["tiny"], ()
        self.seen, self.times, self.tokens, self.busy, self.most_busy = [], [], set(), [], 0
        self.fault = lambda body: None
        self.kind = "vllm"
        self.root, self.props = "/v1", None
        self.listing = lambda entries: {"data": entries}
        self.rewrite = lambda body, reply: reply

    def complete(self, path, body):
        body = {name: value for name, value in body.items() if name not in self.ignored}
        chat = path.endswith("/chat/completions")
        text = (
            self.words.apply_chat_template(body["messages"], add_generation_prompt=True, tokenize=False)
            if chat
            else body["prompt"]
        )
        penalty = body.get("repetition_penalty", body.get("repeat_penalty", 1.0))
        setting = {
            "max_new_tokens": body.get("max_tokens", body.get("max_completion_tokens", 9)),
            "repetition_penalty": float(penalty),
        }
        if temperature := body.get("temperature", 0):
            setting |= {
                "do_sample": True,
                "temperature": temperature,
                "top_k": body.get("top_k", 0),
                "top_p": body.get("top_p", 1.0),
            }
        tokens = tiny.generate(
            self.model, self.words(text, add_special_tokens=not chat)["input_ids"], body.get("seed"), **setting
        )
        text, reason = (
            self.words.decode(tokens, skip_special_tokens=True),
            "stop" if tokens[-1] in (tiny.EOS, tiny.END) else "length",
        )
        stop = next((stop for stop in body.get("stop", ()) if stop in text), None)
        if stop:
            text, reason = text.partition(stop)[0], "stop"
        choice = {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
        if self.kind == "vllm":
            choice["stop_reason"] = stop
        if body.get("logprobs"):  # llama.cpp lists its end token as "", and leaves out a stop string's tokens
            listed = [*text, ""] if reason == "stop" and not stop else text
            choice["logprobs"] = {"content": [{"token": token} for token in listed]}
        return {"choices": [{**choice, "finish_reason": reason}], "usage": {"completion_tokens": len(tokens)}}


class Reply(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, content, **headers):
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        with contextlib.suppress(OSError):
            self.send_response(status)
            for name, value in {"Content_Length": len(data), **headers}.items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(data)

    def trickle(self):
        """A byte at a time, for ten seconds or until the client has gone."""
        with contextlib.suppress(OSError):
            self.send_response(200)
            self.end_headers()
            for _ in range(200):
                self.wfile.write(b" ")
                time.sleep(0.05)

    def do_GET(self):
        server = self.server
        if self.path.startswith("/props") and server.props:
            return self.answer(200, {"default_generation_settings": {"params": server.props}})
        listed = self.path == f"{server.root}/models" and server.names
        self.answer(
            200 if listed else 404, server.listing([{"id": name, "created": time.time()} for name in server.names])
        )

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        token = self.headers["Authorization"]
        server.seen.append((self.path, body))
        server.times.append(time.monotonic())
        server.tokens.add(token)
        faults = {
            "429": lambda: self.answer(429, {"error": "slow down"}, Retry_After=0.3),
            "quota": lambda: self.answer(429, {"error": {"code": "insufficient_quota"}}),
            "500": lambda: self.answer(500, {"error": "Failed to parse input"}),
            "503": lambda: self.answer(503, {"error": "Loading model"}),
            "trickle": self.trickle,
            "hang": lambda: time.sleep(3),
            "cut": lambda: self.answer(200, '{"choices": [{"mess', Content_Length=500),
            "empty": lambda: self.answer(200, {"choices": []}),
            "null": lambda: self.answer(200, {"choices": [{"message": {"content": None}}]}),
            "error": lambda: self.answer(200, {"error": "out of memory", "text": "failed"}),
            "html": lambda: self.answer(200, "<html>Sign in</html>"),
            "502": lambda: self.answer(502, f"<html>Bad gateway for {token}</html>"),
            "400": lambda: self.answer(400, {"error": "the prompt is too long"}),
            "401": lambda: self.answer(401, {"error": f"{token} is not valid"}),
            "moved": lambda: self.answer(307, "", Location=f"{server.url}/elsewhere"),
        }
        if fault := server.fault(body):
            return faults[fault]()
        if refusal := self.path != "/" and REFUSALS[server.kind](body):
            return self.answer(400, {"error": {"message": refusal}})
        server.busy.append(self)
        server.most_busy = max(server.most_busy, len(server.busy))
        with TURN:
            reply = server.handler(body) if self.path == "/" else server.complete(self.path, body)
        server.busy.remove(self)
        self.answer(200, server.rewrite(body, reply))


@contextlib.contextmanager
def serving(handler=None):
    with Mock(handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
