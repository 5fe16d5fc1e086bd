"""A model that a server with OpenAI's routes holds, such as vLLM or llama.cpp. The prompts are the profile's."""

import json
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ... import space
from ...examples.cells import transcript
from ...profiles.profile import Profile
from ...serving.handler import Setting
from ..backend import Generation, Task
from ..description import Description
from ..prompts import as_example, prompted
from ..reasoning import SWITCHES, Tags, is_switched_off, think_tags_in
from . import bodies, replies, servers
from .backend import RemoteBackend
from .bodies import NO_EFFECT, Post
from .client import REFUSED, Client, ServerError
from .replies import Record, Unusable
from .servers import SERVERS

USUAL_LENGTH = 256  # new tokens, where nobody names a limit
OLLAMA = (
    "This is Ollama, whose /v1 routes differ from what is asked of them. They keep the model's own top_k (usually 40) "
    "and repeat_penalty, wrap a chat=False prompt in the model's template, and drop old turns that do not fit its "
    "context. Set top_k 0, repeat_penalty 1 and a large num_ctx in its Modelfile, and keep chat on."
)


class ServerBackend(RemoteBackend):
    on_its_defaults = f"The baseline assumes its usual ones, and {USUAL_LENGTH} tokens"

    def __init__(self, client: Client, kind: str, model: str | None, profile: Profile) -> None:
        self.assumed = {"do_sample": True, "max_new_tokens": USUAL_LENGTH, **SERVERS[kind].defaults}
        self.tunable = SERVERS[kind].names
        self.refused: set[str] = set()  # fields that the server does not take, and that a request can do without
        self.is_ollama = False
        self._tags_seen: Tags = ()
        super().__init__(client, kind, {"id": model}, profile)

    def _identify(self) -> None:
        self.served = _served_model(self.client, self.served["id"])
        self.identity = replace(self.identity, name=self.served["id"])
        self.context = self.served.get("max_model_len")
        super()._identify()

    def post(self, task: Task, named: Collection[str] = ()) -> Post:
        return bodies.for_server(self.kind, self.served["id"], self.profile, task)

    def send(self, post: Post, cancelled: threading.Event | None = None) -> Record:
        """It learns from a refusal which fields to leave out."""
        asks_how_it_ended = self.kind == "llama.cpp" and "stop" in post.body
        if asks_how_it_ended:
            post = bodies.asking_how_it_ended(post)

        def read(reply: Any) -> Record:
            record = replies.from_server(reply, asks_how_it_ended)
            self.is_ollama = reply.get("system_fingerprint") == "fp_ollama"
            self._tags_seen = self._tags_seen or think_tags_in(record)
            return record

        while True:
            sent = bodies.without(post, self.refused)
            try:
                return self.client.send(sent.path, sent.body, read, cancelled)
            except ServerError as error:
                if error.status in REFUSED:
                    self.refused |= set(re.findall(r"Unsupported parameter\W+(\w+)", error.reply)) & NO_EFFECT.keys()
                    if re.search(r"\b[Uu]se\W+max_completion_tokens", error.reply):
                        self.refused.add("max_tokens")
                if bodies.without(post, self.refused) == sent:
                    raise

    def check(self, settings: Sequence[Setting]) -> list[str]:
        return servers.check(self.kind, settings, self.profile)

    def check_settings(self, settings: Sequence[Setting], axes: Sequence[str], stated: Collection[str]) -> list[str]:
        """Only the server can say whether it has OpenAI's limits, or takes a schema, so it is asked for one token."""
        notes = super().check_settings(settings, axes, stated)
        doubts = {}
        for setting in settings:
            if self.kind == "openai":
                doubts[servers.beyond_openai(servers.translated(self.kind, setting, self.profile))] = setting
            if setting.get("json_schema") is not None:
                doubts[f"the json_schema {json.dumps(setting['json_schema'])}"] = setting
        doubts.pop(None, None)
        for doubt, setting in doubts.items():
            try:
                self.send(self.post(self._probe_task(space.decoding_of(setting) | {"max_new_tokens": 1})))
            except ServerError as error:
                if error.status not in REFUSED:
                    raise
                raise ValueError(f"this server cannot serve {doubt:.100}; leave it out. {error}") from None
        if self.is_ollama:
            notes.append(OLLAMA)
        if self.profile.chat_template:
            notes.append("The server applies its own chat template, and not the profile's; start it with that one.")
        return notes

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
        """Its chat template cannot be seen, so this is the usual one."""
        return SWITCHES[0]

    def describe(self) -> Description:
        return replace(super().describe(), refused=sorted(self.refused))

    def prompt(self, input: Any) -> str:
        """The server renders a chat template itself, so these are the turns."""
        body = self.post(Task(as_example(input), self.resolver.setting({}), is_measured=False)).body
        return transcript(body.get("messages") or body["prompt"])


def _served_model(client: Client, wanted: str | None) -> dict[str, Any]:
    """Its entry in the server's list, less what changes from one start to the next."""

    def entries(reply: Any) -> dict[str, Any]:
        try:
            kept = ("id", "root", "parent", "meta", "max_model_len")
            return {entry["id"]: {name: entry[name] for name in kept if name in entry} for entry in reply["data"]}
        except (LookupError, TypeError):
            raise Unusable from None

    try:
        listed = client.send("/v1/models", None, entries)
    except ServerError as error:
        if error.status not in (404, 405, 501):
            raise
        if wanted is None:
            raise ValueError(
                f"{client.url} lists no models; check the URL and kind=, or name one with model="
            ) from None
        return {"id": wanted}
    if wanted is None and len(listed) == 1:
        (wanted,) = listed
    if wanted not in listed:
        raise ValueError(f"{client.url} serves {', '.join(map(repr, listed)) or 'nothing'}; name one with model=")
    return listed[wanted]
