"""One request to a server of some kind, and its reply as a record."""

import functools
import threading
from typing import Any, NamedTuple

from ...serving.profile import Profile
from . import bodies
from .bodies import Post, Record
from .client import Client, ServerError
from .dialect import Dialect
from .servers import HANDLER


class Connection(NamedTuple):
    """What `connect` was told, which holds under every profile."""

    client: Client
    kind: str
    form: Any
    field: str | None
    concurrency: int
    same_model: bool
    dialect: Dialect

    def send(self, post: Post, profile: Profile, cancelled: threading.Event | None = None) -> Record:
        if self.kind == HANDLER:
            read = functools.partial(bodies.from_handler, profile=profile, field=self.field)
            return self.client.send(post.path, post.body, read, cancelled)
        asks_how_it_ended = self.kind == "llama.cpp" and "stop" in post.body
        if asks_how_it_ended:
            post = bodies.asking_how_it_ended(post)
        read = functools.partial(bodies.from_server, asked_how_it_ended=asks_how_it_ended)
        return self.dialect.send(self.client, post, read, cancelled)

    def generation(self, post: Post, profile: Profile, cancelled: threading.Event | None = None) -> Record:
        record = self.send(post, profile, cancelled)
        try:
            (record.get("reasoning", "") + record["output"]).encode()
        except UnicodeEncodeError as error:
            raise ServerError(
                f"the reply holds {error.object[error.start]!r}, which is half of a character (a surrogate pair that "
                "was cut). Mend how the server shortens or encodes its text, or drop the example."
            ) from None
        return record
