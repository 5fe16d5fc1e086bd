"""A model that a server holds: an Inference Endpoint, or anything with OpenAI's routes."""

import contextlib
import copy
import os
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from ... import space
from ...common.fingerprints import fingerprint
from ...common.messages import say, warn
from ...common.progress import ProgressCallback, no_progress
from ...examples.cells import transcript
from ...examples.conversations import for_template
from ...profiles import as_profile
from ...serving.parameters import IN_REQUESTS, Setting, coerce
from ...serving.profile import Profile, Resolver
from .. import forms
from ..candidates import candidate_tasks, outcome_of
from ..prompts import as_example, given_for, prompt_columns, prompted
from ..protocol import Generation, Identity, Memory, Options, Task
from . import bodies, probing, recognition, servers
from .bodies import Post, Record
from .client import REFUSED, Client, ServerError
from .connection import Connection
from .dialect import OLLAMA, Dialect
from .servers import HANDLER, SERVERS

USUAL_LENGTH = 256  # new tokens, where nobody names a limit
WAY_OF_DECODING = {"do_sample", "num_beams", "temperature"}  # each of them implies something for the others


def connect(
    url: str,
    kind: str,
    model: str | None,
    profile: Profile | str | os.PathLike | None,
    *,
    form: Any,
    field: str | None,
    token: str | None,
    concurrency: int,
    timeout: float,
    retries: int,
    same_model: bool,
) -> "RemoteBackend":
    servers.check_choice("kind", kind, servers.KINDS)
    are_whole = isinstance(concurrency, int) and isinstance(retries, int)
    if not (are_whole and concurrency > 0 and timeout > 0 and retries >= 0):
        raise ValueError("concurrency and timeout must be above 0, and retries a whole number of 0 or more")
    if field and kind != HANDLER:
        raise ValueError("field= says where a handler's reply holds its text, so it needs kind='handler'")
    if form is not None and kind != HANDLER:
        raise ValueError("form= describes a handler's request, so it needs kind='handler'")
    if form is not None:
        forms.check(form)
    profile = as_profile(profile)
    client = Client(url, token, servers.token_variables(kind), timeout, retries)
    served = {"id": model or client.url} if kind == HANDLER else recognition.served_model(client, model)
    backend = RemoteBackend(Connection(client, kind, form, field, concurrency, same_model, Dialect()), served, profile)
    backend.fingerprint()  # its first request shows that the server answers
    if client.token_source:
        say(f"Connected to {backend.identity.label}, with the token in {client.token_source}.")
    else:
        say(f"Connected to {backend.identity.label}.")
    return backend


class RemoteBackend:
    def __init__(self, connection: Connection, served: dict[str, Any], profile: Profile) -> None:
        client = connection.client
        kind = connection.kind
        self.kind = kind
        self.identity = Identity(served["id"], "unknown", client.url, kind)
        self.profile = profile
        self.prompt_columns = prompt_columns(profile)
        if connection.form:
            self.prompt_columns = forms.columns_in(connection.form)
        self.builds_prompts = kind != HANDLER
        self.knows_finish_reasons = kind != HANDLER
        assumed = {}
        if kind != HANDLER:
            assumed = {"do_sample": True, "max_new_tokens": USUAL_LENGTH, **SERVERS[kind].defaults}
        self.resolver = Resolver(profile, assumed, seq2seq=False)
        self._client = client
        self._served = served
        self._connection = connection
        self._named: set[str] = set()  # what this sweep sets, which for a handler is all that it sends
        self._probes: dict[str, str] = {}
        self._fingerprint = ""
        self._probe_answer: list[str] = []  # in the fingerprint: one text, or none if the server's is not steady
        self._is_sweeping = False
        self._generated = 0
        self._retried_before = 0  # by the client, when the sweep began

    def generate(self, input: Any, seed: int | None, parameters: Mapping[str, Any]) -> str:
        given = {name: value for name, value in parameters.items() if value is not None or name == "system"}
        setting = space.resolve(given, self.resolver)
        named = space.checked(given, self.resolver)
        for note in self._check([setting]):
            warn(note)
        task = Task(as_example(input), setting, coerce("seed", seed))
        candidates = []
        for each in candidate_tasks(task):
            record = self._connection.generation(self._post(each, named), self.profile)
            candidates.append(self.restore(each, record))
        return outcome_of(task, candidates).served.text

    def prompt(self, input: Any) -> str:
        """The server renders a chat template itself, so these are the turns."""
        if not self.builds_prompts:
            raise ValueError("a handler behind a URL does not show its prompt; use gk.load_handler on its folder")
        body = self._post(Task(as_example(input), self.resolver.setting({}))).body
        return transcript(body.get("messages") or body["prompt"])

    def with_profile(self, profile: Any) -> "RemoteBackend":
        other = RemoteBackend(self._connection, self._served, as_profile(profile))
        other._fingerprint = self._fingerprint
        return other

    @property
    def is_closed(self) -> bool:
        return self._client.is_closed

    def close(self) -> None:
        self._client.close()

    def for_sweep(self, options: Options) -> "RemoteBackend":
        if options != Options():
            raise ValueError("engine, max_rows and workers are for a model in this process; use connect(concurrency=)")
        backend = copy.copy(self)
        backend._named = set(self._named)
        backend._retried_before = self._client.retried
        backend._fingerprint = ""
        backend._is_sweeping = True
        return backend

    def opened(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def default_space(self, resolver: Resolver) -> list[space.Grid]:
        return servers.servable(self.kind, space.default_space(resolver))

    def _check(self, settings: Sequence[Setting]) -> list[str]:
        if self.kind != HANDLER:
            return servers.check(self.kind, settings, self.profile)
        for setting in settings:
            if any(value != space.own_value(axis, self.profile) for axis, value in space.prompt_of(setting).items()):
                raise ValueError("the handler builds its own prompts, so none can be sent; tune them with gk.load")
            for name in servers.in_effect(setting):
                if name not in IN_REQUESTS:
                    raise ValueError(f"no request to a handler can set {name}; leave it out")
        return []

    def check_settings(
        self, settings: Sequence[Setting], axes: Sequence[str], stated: Collection[str] = ()
    ) -> list[str]:
        notes = self._check(settings)
        for what, setting in probing.doubtful(self.kind, settings, self.profile):
            self._try_one_token(setting, what)
        if any("select" in setting for setting in settings):
            notes.append(
                "The server is asked for each of the candidates, and grugkit chooses among them. No server does that, "
                "so such a setting cannot be exported from this run."
            )
        if self._connection.dialect.is_ollama:
            notes.append(OLLAMA)
        swept = ["temperature" if name == "do_sample" else name for name in space.varying(settings)]
        if not self._is_sweeping:  # a new sweep is being planned
            self._named = set()
            self._probes = {}
        self._named |= {*axes, *stated, *swept}
        notes += [
            f"The server seems to ignore {name}: probe requests with extreme values did not show its effect. Settings "
            "that differ only in it may differ only by chance."
            for name in dict.fromkeys([*swept, *probing.constraints_in(settings)])
            if probing.ignores(name, self._probe)
        ]
        told = {*self.profile.defaults, *self.profile.locked, *stated}
        if not (told & WAY_OF_DECODING and "max_new_tokens" in told):
            if self.kind == HANDLER:
                usual = "It keeps its own values for what this sweep does not name, whatever the tables show"
            else:
                usual = f"The baseline assumes its usual ones, and {USUAL_LENGTH} tokens"
            notes.append(f"A server does not tell its defaults. {usual}; state today's with baseline=.")
        if self.builds_prompts and self.profile.chat_template:
            notes.append("The server applies its own chat template, and not the profile's; start it with that one.")
        return notes

    def _try_one_token(self, setting: Setting, what: str) -> None:
        task = Task(self._probe_example(), space.decoding_of(setting) | {"max_new_tokens": 1})
        try:
            self._connection.send(self._post(task), self.profile)
        except ServerError as error:
            if error.status not in REFUSED:
                raise
            raise ValueError(f"this server cannot serve {what}; leave it out. {error}") from None

    def _probe_example(self) -> dict[str, str]:
        columns = [name for name in self.prompt_columns if name != "tools"]
        return dict.fromkeys(["input", *columns], probing.PROMPT)

    def _probe(self, values: Setting) -> str:
        key = space.key(values)
        if key not in self._probes:
            self._probes[key] = self._ask(values)
        return self._probes[key]

    def _ask(self, values: Setting) -> str:
        """All that the server writes for the probe's prompt, whatever the profile locks or adds."""
        plain = self if self.kind == HANDLER else self.with_profile(Profile(chat=self.profile.chat))
        resolver = Resolver(Profile(think_tags=self.profile.think_tags), {"top_k": 0}, seq2seq=False)
        setting = space.resolve(values, resolver)
        task = Task(plain._probe_example(), setting, 1 if setting["do_sample"] else None)
        record = self._connection.send(plain._post(task, values), self.profile)
        return record.get("reasoning", "") + record["output"]

    def shortens(self, task: Task) -> bool:
        self._post(task)
        return False  # a server refuses an input that is too long

    def batches(self, task: Task) -> bool:
        return False  # however it batches, that is how it serves

    def fingerprint(self) -> str:
        """Other weights can hide behind one name, so it holds a short greedy answer, if that is steady."""
        if not self._fingerprint:
            if self.builds_prompts:
                self._served = recognition.served_model(self._client, self._served["id"])
            self._probe_answer = recognition.steady_answer(self._ask)
            self._fingerprint = self._fingerprint_under(self._probe_answer)
        return self._fingerprint

    def _fingerprint_under(self, answer: list[str] | None) -> str:
        return fingerprint(self._client.url.removesuffix("/v1"), self.kind, self._served, answer)

    def recognise(self, store: Memory, tasks: Sequence[Task]) -> list[str]:
        """If the store holds more of these tasks under another answer to the probe, say so, or take that one."""
        self.fingerprint()
        server = self._fingerprint_under(None)
        now = self._probe_answer
        answers = recognition.possible_answers(now, store.probe_answers(server))
        store.add_probe_answer(server, now)
        requests = [self._key_parts(self._post(task), task) for task in tasks]

        def stored_under(answer: list[str]) -> int:
            model = self._fingerprint_under(answer)
            return len(store.generations({fingerprint(model, *parts) for parts in requests}))

        before = max(answers, key=stored_under)
        if before == now:
            return []
        if self._connection.same_model:
            self._fingerprint = self._fingerprint_under(before)
        return [recognition.on_a_change(now, before, self._connection.same_model)]

    def _profile_for(self, task: Task) -> Profile:
        if space.prompt_of(task.setting):
            return prompted(self.profile, task.setting)
        return self.profile

    def _post(self, task: Task, named: Collection[str] | None = None) -> Post:
        """A handler is sent only the `named` parameters, so that it keeps its own values for the rest."""
        if self.builds_prompts:
            profile = self._profile_for(task)
            given = given_for(task.example, profile)
            return bodies.for_server(self.kind, self._served["id"], profile, given, task.setting, task.seed)
        if named is None:
            named = self._named
        names = {*named, *self.profile.defaults}
        if names & WAY_OF_DECODING:
            names |= WAY_OF_DECODING
        parameters = {name: value for name, value in space.decoding_of(task.setting).items() if name in names}
        parameters = servers.without_candidates(parameters)
        if "candidates" in names:  # the handler may have several by default
            parameters["candidates"] = 1
        if task.seed is not None:
            parameters["seed"] = task.seed
        form = self._connection.form
        if form:
            example = for_template(task.example, self.prompt_columns, "messages" in forms.placeholders(form))
            columns = {name: value for name, value in example.items() if name != "references"}
            return Post("", forms.request_for(form, forms.values_of(columns), parameters))
        body = {"inputs": given_for(task.example, self.profile)}
        if parameters:
            body["parameters"] = parameters
        return Post("", body)

    def key(self, task: Task) -> str:
        return fingerprint(self.fingerprint(), *self._key_parts(self._post(task), task))

    def _key_parts(self, post: Post, task: Task) -> list[Any]:
        if not self.builds_prompts:
            return [post, self._connection.field, self.profile.reply]
        if self.kind == "llama.cpp":  # -1 means the same, and stores hold it
            post = post._replace(body=post.body | {"repeat_last_n": -1})
        if task.setting.get("json_schema") is not None:
            return [post, space.in_order(task.setting)["json_schema"]]
        return [post]

    def earlier_key(self, task: Task) -> str | None:
        if not (self.builds_prompts and self.profile.stop and self.profile.think_tags):
            return None
        post = self.with_profile(self.profile.replace(think_tags=()))._post(task)
        return fingerprint(self.fingerprint(), *self._key_parts(post, task))

    def run(
        self, tasks: Sequence[Task], on_progress: ProgressCallback = no_progress
    ) -> Iterator[tuple[Task, Generation]]:
        """After a failure nothing new is sent, and what is under way is still handed over."""
        pool = ThreadPoolExecutor(self._connection.concurrency)
        cancelled = threading.Event()
        waiting = deque(tasks)
        sent: dict[Future[Record], Task] = {}
        failure = None
        finished = 0
        try:
            while sent or (waiting and not failure):
                while waiting and not failure and len(sent) < self._connection.concurrency:
                    task = waiting.popleft()
                    sent[pool.submit(self._connection.generation, self._post(task), self.profile, cancelled)] = task
                for future in wait(sent, return_when=FIRST_COMPLETED).done:
                    task = sent.pop(future)
                    error = future.exception()
                    if error:
                        failure = failure or _with_example(error, task)
                        cancelled.set()
                        continue
                    self._generated += 1
                    finished += 1
                    yield task, self.restore(task, future.result())
                    on_progress(finished / len(tasks))
        finally:
            cancelled.set()
            pool.shutdown(wait=False)
        if failure:
            raise failure

    def restore(self, task: Task, record: Any) -> Generation:
        starts_in_reasoning = False
        if self.profile.think_tags:
            starts_in_reasoning = bodies.may_start_in_reasoning(self._post(task), self._profile_for(task), task.setting)
        text, think_cut_off = bodies.answer_in(record, self.profile, starts_in_reasoning)
        think = bodies.reasoning_in(record, self.profile, think_cut_off)
        return Generation(
            text,
            record["finish_reason"],
            record["new_tokens"],
            record,
            think_cut_off,
            think,
            record.get("prompt_tokens"),
        )

    def work(self) -> dict[str, Any]:
        retries = self._client.retried - self._retried_before
        return {"tree": 0, "generate": self._generated, "reasons": {}, "retries": retries, "server": self._client.url}

    def describe(self) -> dict[str, Any]:
        return {
            "model": self.identity.to_dict(),
            "profile": self.profile.to_dict(),
            "token_ids": {},
            "server": self.kind,
            "named": sorted(self._named),
            "form": self._connection.form,
            "refused": sorted(self._connection.dialect.refused),
        }

    def request(self, task: Task) -> dict[str, Any]:
        return {"posts": [self._post(each) for each in candidate_tasks(task)]}

    def serving(self, defaults: Setting) -> Callable[[dict[str, Any]], Any]:
        return lambda request: [self._connection.send(post, self.profile) for post in request["posts"]]


def _with_example(error: BaseException, task: Task) -> BaseException:
    if isinstance(error, ServerError) and "id" in task.example:
        return ServerError(f"example {task.example['id']!r}: {error}")
    return error
