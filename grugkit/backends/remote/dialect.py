"""What a server with OpenAI's routes shows of itself only in its replies."""

import re
import threading
from collections.abc import Callable, Iterable
from typing import Any

from .bodies import Post
from .client import REFUSED, Client, ServerError

NO_EFFECT = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
OLLAMA = (
    "This is Ollama, whose /v1 routes differ from what is asked of them. They keep the model's own top_k (usually 40) "
    "and repeat_penalty, wrap a chat=False prompt in the model's template, and drop old turns that do not fit its "
    "context. Set top_k 0, repeat_penalty 1 and a large num_ctx in its Modelfile, and keep chat on."
)


class Dialect:
    def __init__(self, refused: Iterable[str] = ()) -> None:
        self.refused = set(refused)  # fields that the server does not take, and that a request can do without
        self.is_ollama = False

    def adapted(self, post: Post) -> Post:
        """The same request, without the refused fields. A value that has an effect is never dropped."""
        body = dict(post.body)
        if "max_tokens" in self.refused:  # OpenAI's reasoning models; other servers would ignore the new name
            body["max_completion_tokens"] = body.pop("max_tokens")
        for name, value in NO_EFFECT.items():
            if name in self.refused and body.get(name) == value:
                del body[name]
        return post._replace(body=body)

    def send(self, client: Client, post: Post, read: Callable[[Any], Any], cancelled: threading.Event | None) -> Any:
        def noting(reply: Any) -> Any:
            record = read(reply)
            self.is_ollama = reply.get("system_fingerprint") == "fp_ollama"
            return record

        while True:
            sent = self.adapted(post)
            try:
                return client.send(sent.path, sent.body, noting, cancelled)
            except ServerError as error:
                if error.status in REFUSED:
                    self.refused |= _fields_named_in(str(error))
                if self.adapted(post) == sent:
                    raise


def _fields_named_in(message: str) -> set[str]:
    names = set(re.findall(r"Unsupported parameter\W+(\w+)", message)) & NO_EFFECT.keys()
    if re.search(r"\b[Uu]se\W+max_completion_tokens", message):
        names.add("max_tokens")
    return names
