"""A handler behind a URL, such as an Inference Endpoint. It builds its own prompts."""

import functools
import threading
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from ... import space
from ...profiles.parameters import IN_REQUESTS
from ...profiles.profile import PLAIN_REPLY, Profile
from ...serving.handler import Setting
from .. import request_formats
from ..backend import Task
from ..description import HANDLER, Description
from . import bodies, replies, servers
from .backend import RemoteBackend
from .bodies import Post
from .client import Client
from .replies import Record


class EndpointBackend(RemoteBackend):
    builds_prompts = False
    knows_finish_reasons = False

    def __init__(self, client: Client, model: str | None, profile: Profile, form: Any, field: str | None) -> None:
        if form is not None:
            request_formats.check(form)
        self.form = form
        self.field = field
        super().__init__(client, HANDLER, {"id": model or client.url}, profile)

    def _take_profile(self, profile: Profile) -> None:
        super()._take_profile(profile)
        if self.form:
            self.prompt_columns = request_formats.columns_in(self.form)

    def post(self, task: Task, named: Collection[str]) -> Post:
        return bodies.for_handler(self.profile, self.form, task, named)

    def send(self, post: Post, cancelled: threading.Event | None = None) -> Record:
        read = functools.partial(replies.from_handler, profile=self.profile, field=self.field)
        return self.client.send(post.path, post.body, read, cancelled)

    def check(self, settings: Sequence[Setting]) -> list[str]:
        for setting in settings:
            if any(value != space.own_value(axis, self.profile) for axis, value in space.prompt_of(setting).items()):
                raise ValueError("the handler builds its own prompts, so none can be sent; tune them with gk.load")
            for name in servers.in_effect(setting):
                if name not in IN_REQUESTS:
                    raise ValueError(f"no request to a handler can set {name}; leave it out")
        return []

    def on_its_defaults(self) -> str:
        return "A handler keeps its own values for what this sweep does not name, whatever the tables show"

    def hides_length(self, origin: str) -> bool:
        return origin == "transformers"

    def key_parts(self, task: Task) -> list[Any]:
        return [self.post(task, self.named), self.field, self.profile.reply or PLAIN_REPLY]

    def describe(self) -> Description:
        return replace(super().describe(), form=self.form)

    def prompt(self, input: Any) -> str:
        raise ValueError("a handler behind a URL does not show its prompt; use gk.load_handler on its folder")
