"""A model that a server with OpenAI's routes holds, such as vLLM or llama.cpp. The prompts are the profile's."""

import json
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ... import space
from ...examples.cells import transcript
from ...profiles.parameters import OFF
from ...profiles.profile import USUAL_THINK_TAGS, Profile
from ...serving.handler import Setting
from ..backend import Generation, Task
from ..description import Description
from ..prompts import as_example, prompted
from ..reasoning import LOW_EFFORT, SWITCHES, Tags, is_switched_off, think_tags_in
from . import bodies, listing, probing, replies, servers
from .backend import RemoteBackend
from .bodies import NO_EFFECT, Post
from .client import REFUSED, Client, ServerError
from .replies import Record
from .servers import SERVERS

USUAL_LENGTH = 256  # new tokens, where nobody names a limit
UNSUPPORTED = re.compile(r"Unsupported (?:parameter|value)\W+(\w+)")
OUT_OF_TOKENS = "max_tokens or model output limit was reached"  # OpenAI's refusal, when reasoning used them all
OLLAMA = (
    "This is Ollama, whose /v1 routes differ from what is asked of them. They keep the model's own top_k (usually 40) "
    "and repeat_penalty, wrap a chat=False prompt in the model's template, and drop old turns that do not fit its "
    "context. Set top_k 0, repeat_penalty 1 and a large num_ctx in its Modelfile, and keep chat on."
)


class ServerBackend(RemoteBackend):
    def __init__(self, client: Client, kind: str, model: str | None, profile: Profile) -> None:
        served = listing.served_model(client, model)
        told = listing.llama_cpp_defaults(client, served["id"]) if kind == "llama.cpp" else {}
        self.assumed = {"do_sample": True, "max_new_tokens": USUAL_LENGTH, **SERVERS[kind].defaults}
        self.assumed |= {name: value for name, value in told.items() if name in self.assumed or value != OFF[name]}
        self._told = told
        self.tunable = SERVERS[kind].names
        self.refused: set[str] = set()  # fields that the server takes only at a value without effect, or not at all
        self.is_ollama = False
        self._tags_seen: Tags = ()
        super().__init__(client, kind, served, profile)
        if self._is_openai_reasoning_model:
            self._tags_seen = USUAL_THINK_TAGS  # it hides its reasoning, and needs the room for it all the same
            self._refusal_of({"do_sample": True, "temperature": 1.0, "stop_strings": ["."]})

    def on_its_defaults(self) -> str:
        length = f"{self.assumed['max_new_tokens']} tokens"
        if self._told:
            return f"The baseline has the server's defaults, and {length}"
        return f"A server does not tell its defaults. The baseline assumes its usual ones, and {length}"

    @property
    def _is_openai_reasoning_model(self) -> bool:
        return "temperature" in self.refused

    def _identify(self) -> None:
        self.served = listing.served_model(self.client, self.served["id"])
        self.context = self.served.get("max_model_len")
        super()._identify()

    def post(self, task: Task, named: Collection[str] = ()) -> Post:
        return bodies.for_server(self.kind, self.served["id"], self.profile, task)

    def send(self, post: Post, cancelled: threading.Event | None = None) -> Record:
        """Send a request. If the server refuses a field that has no effect, leave that out from then on."""
        asks_how_it_ended = self.kind == "llama.cpp" and "stop" in post.body
        if asks_how_it_ended:
            post = bodies.asking_how_it_ended(post)

        def read(reply: Any) -> Record:
            record = replies.from_server(reply, asks_how_it_ended)
            self.is_ollama = reply.get("system_fingerprint") == "fp_ollama"
            self._tags_seen = self._tags_seen or think_tags_in(record)
            return record

        while True:
            sent = bodies.as_sent(post, self.refused)
            try:
                return self.client.send(sent.path, sent.body, read, cancelled)
            except ServerError as error:
                if error.status not in REFUSED:
                    raise
                if OUT_OF_TOKENS in error.reply:
                    return replies.without_text("length", sent.body.get("max_completion_tokens", 0))
                self.refused |= set(UNSUPPORTED.findall(error.reply)) & {*NO_EFFECT, "stop"}
                if re.search(r"\b[Uu]se\W+max_completion_tokens", error.reply):
                    self.refused.add("max_tokens")
                if bodies.as_sent(post, self.refused) == sent:
                    raise

    def _refusal_of(self, setting: Setting) -> ServerError | None:
        """Ask for a few tokens under this setting."""
        try:
            self.send(self.post(self._probe_task(setting | {"max_new_tokens": probing.FEWEST_TOKENS})))
        except ServerError as error:
            if error.status not in REFUSED:
                raise
            return error
        return None

    def check(self, settings: Sequence[Setting]) -> list[str]:
        notes = servers.check(self.kind, settings, self.profile)
        names = SERVERS[self.kind].names
        for setting in settings:
            for name, value in servers.translated(self.kind, setting, self.profile).items():
                field = names[name].field
                if field in self.refused - {"max_tokens"} and value != NO_EFFECT.get(field):
                    raise ValueError(
                        f"this model refuses {name}={value!s:.80}, as OpenAI's reasoning models do; leave it out"
                    )
        return notes

    def ignored(self, settings: Sequence[Setting]) -> list[str]:
        """As for any server, and whether thinking can be switched off. A model that cannot be greedy is not probed."""
        if self._is_openai_reasoning_model:
            return []
        names = super().ignored(settings)
        switched_off = [each for each in settings if is_switched_off(self._chat_options(each))]
        if switched_off:
            task = self._probe_task(self._for_a_probe(switched_off[0]) | {"max_new_tokens": probing.FEWEST_TOKENS})
            if self.send(self.post(task)).get("reasoning", "").strip():
                names.append("chat_options")
        return names

    def _chat_options(self, setting: Setting) -> dict[str, Any]:
        return dict(setting.get("chat_options", self.profile.chat_options) or {})

    @staticmethod
    def _for_a_probe(setting: Setting) -> Setting:
        """The setting without the parts of its prompt that need examples."""
        return space.decoding_of(setting) | {name: setting[name] for name in setting.keys() & {"chat_options"}}

    def check_settings(self, settings: Sequence[Setting], axes: Sequence[str], stated: Collection[str]) -> list[str]:
        """Check the settings, and ask the server whether it takes any schema or any value beyond OpenAI's limits."""
        self.check(settings)
        doubts = {}
        for setting in settings:
            if self.kind == "openai":
                doubts[servers.beyond_openai(servers.translated(self.kind, setting, self.profile))] = setting
            if self.kind == "openai" and self._chat_options(setting):
                doubts[f"chat_options={self._chat_options(setting)}"] = setting
            if setting.get("json_schema") is not None:
                doubts[f"the json_schema {json.dumps(setting['json_schema'])}"] = setting
        doubts.pop(None, None)
        for doubt, setting in doubts.items():
            if refusal := self._refusal_of(self._for_a_probe(setting)):
                raise ValueError(f"this server cannot serve {doubt:.100}; leave it out. {refusal}")
        notes = super().check_settings(settings, axes, stated)
        if self.is_ollama:
            notes.append(OLLAMA)
        if self.profile.chat_template:
            notes.append("The server applies its own chat template, and not the profile's; start it with that one.")
        return notes

    def guesses_length(self, origin: str) -> bool:
        return "max_new_tokens" not in self._told and super().guesses_length(origin)

    def key_parts(self, task: Task) -> list[Any]:
        post = self.post(task)
        if self.kind == "llama.cpp":  # -1 means the same, and stores hold it
            post = post._replace(body=post.body | {"repeat_last_n": -1})
        if task.setting.get("json_schema") is not None:
            return [post, space.in_order(task.setting)["json_schema"]]
        return [post]

    def read(self, task: Task, record: Any) -> Generation:
        return replies.generation(record, self.profile, self._may_start_in_reasoning(task))

    def _may_start_in_reasoning(self, task: Task) -> bool:
        """Whether the prompt may end in the opening tag. A server's chat template cannot be seen, and most such do."""
        if self._is_openai_reasoning_model:  # whose reasoning is never in the text
            return False
        if not self.profile.think_tags or task.setting.get("thinking_budget") == 0:  # which closes it at once
            return False
        profile = prompted(self.profile, task.setting)
        opening = profile.think_tags[0].strip()
        body = self.post(task).body
        if "prompt" in body:
            return body["prompt"].rstrip().endswith(opening)
        return not is_switched_off(profile.chat_options) and opening in (profile.chat_template or opening)

    def detected_think_tags(self) -> Sequence[str]:
        return self._tags_seen

    def thinking_switch(self) -> Mapping[str, Any]:
        """The usual switch, since a server's chat template cannot be seen."""
        return LOW_EFFORT if self._is_openai_reasoning_model else SWITCHES[0]

    def describe(self) -> Description:
        return replace(super().describe(), refused=sorted(self.refused))

    def prompt(self, input: Any) -> str:
        return self.prompt_of(Task(as_example(input), self.resolver.setting({}), is_measured=False))

    def prompt_of(self, task: Task) -> str:
        """The turns that are sent, since the server renders its chat template itself."""
        body = self.post(task).body
        return transcript(body.get("messages") or body["prompt"])
