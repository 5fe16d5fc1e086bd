"""A model behind a URL. Each generation is one request."""

import copy
import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any, Self

from ... import space
from ...common.fingerprints import fingerprint
from ...common.messages import count, listed, warn
from ...common.progress import ProgressCallback, no_progress
from ...common.work import Work
from ...formats import earlier_probe_answers
from ...profiles.profile import Profile
from ...profiles.resolver import Resolver
from ...profiles.values import coerce
from ...serving.handler import Setting
from ..backend import FAILED, Backend, Generation, Options, Task
from ..candidates import candidate_tasks, outcome_of
from ..description import Description, Identity
from ..prompts import as_example, prompt_columns
from . import probing, replies, servers
from .bodies import DECODING_MODE, Post
from .client import Client, ServerError
from .replies import Record

if TYPE_CHECKING:
    from ...tuning.store import Store

REPLAYS = 3  # of stored requests, before any others are reused


class RemoteBackend(Backend):
    assumed: Setting = {}  # the server's defaults, which it does not tell
    runs_in_batches = False
    sees_chat_template = False

    def __init__(self, client: Client, kind: str, served: dict[str, Any], profile: Profile) -> None:
        """`served` is the model's entry in the server's list."""
        self.client = client
        self.kind = kind
        self.served = served
        self.identity = Identity(served["id"], "unknown", client.url, kind)
        self.named: Collection[str] = ()  # the parameters that a sweep sets
        self.work = Work()
        self._take_profile(profile)
        self._identify()

    @abstractmethod
    def post(self, task: Task, named: Collection[str]) -> Post:
        """The request for a task."""

    @abstractmethod
    def send(self, post: Post, cancelled: threading.Event | None = None) -> Record: ...

    @abstractmethod
    def check(self, settings: Sequence[Setting]) -> list[str]:
        """Refuse what no request can ask for. Returns notes on what the server reads differently."""

    @abstractmethod
    def on_its_defaults(self) -> str:
        """What the baseline has where the user states nothing."""

    @abstractmethod
    def key_parts(self, task: Task) -> list[Any]: ...

    def _take_profile(self, profile: Profile) -> None:
        self.profile = profile
        self.prompt_columns = prompt_columns(profile)
        self.resolver = Resolver(profile, self.assumed, seq2seq=False)

    def _identify(self) -> None:
        """Set the fingerprint. It holds a short greedy answer, since other weights can hide behind one name."""
        self._answer = probing.steady_answer(self._ask)
        self.fingerprint = self._fingerprint_under(self._answer)

    def _fingerprint_under(self, answer: list[str] | None) -> str:
        return fingerprint(self.client.url.removesuffix("/v1"), self.kind, self.served, answer)

    def _probe_task(self, setting: Setting, seed: int | None = None) -> Task:
        columns = [name for name in self.prompt_columns if name != "tools"]
        return Task(dict.fromkeys(["input", *columns], probing.PROMPT), setting, seed)

    def _ask(self, values: Setting) -> str:
        """Send the probe's prompt under these values, without the profile's locks or prompt, and give all the text."""
        plain = self.with_profile(Profile(chat=self.profile.chat)) if self.builds_prompts else self
        resolver = Resolver(Profile(think_tags=self.profile.think_tags), {"top_k": 0}, seq2seq=False)
        setting = space.resolve(values, resolver)
        record = self.send(plain.post(plain._probe_task(setting, 1 if setting["do_sample"] else None), values))
        return record.get("reasoning", "") + record["output"]

    def check_settings(self, settings: Sequence[Setting], axes: Sequence[str], stated: Collection[str]) -> list[str]:
        notes = self.check(settings)
        if any("select" in setting for setting in settings):
            notes.append(
                "The server is asked for each of the candidates, and grugkit chooses among them. No server does that, "
                "so such a setting cannot be exported from this run."
            )
        notes += [
            f"The server seems to ignore {name}: probe requests with extreme values did not show its effect. Settings "
            "that differ only in it may differ only by chance."
            for name in self.ignored(settings)
        ]
        told = {*self.profile.defaults, *self.profile.locked, *stated}
        if not (told & DECODING_MODE and "max_new_tokens" in told):
            notes.append(f"{self.on_its_defaults()}; state today's with baseline=.")
        return notes

    def ignored(self, settings: Sequence[Setting]) -> list[str]:
        """The parameters of these settings that seem to have no effect on the server."""
        return probing.ignored(settings, self._ask)

    def guesses_length(self, origin: str) -> bool:
        return origin in ("transformers", "generation config")  # the latter is `assumed`

    def check_exportable(self, settings: Sequence[Setting]) -> None:
        servers.refuse_what_needs_a_handler(self.kind, settings, self.profile)

    def for_sweep(self, options: Options) -> Self:
        if options._replace(named=()) != Options():
            raise ValueError("engine, max_rows and workers are for a model in this process; use connect(concurrency=)")
        backend = copy.copy(self)
        backend.named = options.named
        backend.work = Work()
        backend._identify()
        return backend

    def shortens(self, task: Task) -> bool:
        self.post(task, self.named)
        return False  # a server refuses an input that is too long

    def key(self, task: Task) -> str:
        return fingerprint(self.fingerprint, *self.key_parts(task))

    def recognise(self, store: "Store", tasks: Sequence[Task]) -> list[str]:
        """Warn of stored generations from when the probe had another answer, or under `same_model` use them."""
        server = self._fingerprint_under(None)
        now = self._answer
        answers = [now, *store.probe_answers(server), *earlier_probe_answers(now)]
        store.add_probe_answer(server, now)
        requests = [self.key_parts(task) for task in tasks]

        def stored_under(answer: list[str]) -> int:
            model = self._fingerprint_under(answer)
            return len(store.generations({fingerprint(model, *parts) for parts in requests}))

        before = max(answers, key=stored_under)
        if now and before[:1] == now and not self.client.same_model:
            alike = sorted((answer for answer in answers if answer[:1] == now), key=stored_under, reverse=True)
            return self._tell_apart(store, tasks, list(dict.fromkeys(map(tuple, alike))))
        if before == now:
            return []
        if self.client.same_model:
            self.fingerprint = self._fingerprint_under(before)
        return [probing.on_a_change(now, before[:1], self.client.same_model)]

    def _tell_apart(self, store: "Store", tasks: Sequence[Task], alike: list[tuple[str, ...]]) -> list[str]:
        """Send a few stored requests again, since a fine-tuned model often answers the probe as its base does.

        Weights that write other text get a number after their answer.
        """
        repeatable = [task for task in tasks if task.seed is None or self.kind != "openai"]
        repeatable.sort(key=lambda task: task.seed is not None)
        for answer in alike:
            self.fingerprint = self._fingerprint_under(list(answer))
            stored = store.generations(map(self.key, repeatable))
            asked = [task for task in repeatable if self.key(task) in stored][:REPLAYS]
            texts = [self._generate(self.post(task, self.named))["output"] for task in asked]
            changed = [text != stored[self.key(task)]["output"] for task, text in zip(asked, texts, strict=True)]
            if sum(changed) <= len(changed) / 2:  # a busy server may round one of them in another way
                return []
        numbered = [*self._answer, str(len(alike))]
        store.add_probe_answer(self._fingerprint_under(None), numbered)
        self.fingerprint = self._fingerprint_under(numbered)
        return [
            "The server no longer gives the replies that the store holds from it, so its weights seem to have changed, "
            "and this starts afresh. If they have not, connect with same_model=True (--same-model)."
        ]

    def run(self, tasks: Sequence[Task], on_progress: ProgressCallback = no_progress) -> Iterator[tuple[Task, Any]]:
        """Send the requests in parallel. After a failure none is started, and those under way are still yielded."""
        pool = ThreadPoolExecutor(self.client.concurrency)
        cancelled = threading.Event()
        waiting = deque(tasks)
        sent: dict[Future[Record], Task] = {}
        failure = None
        finished = 0
        failed: list[Task] = []
        retried = self.client.retried
        try:
            while sent or (waiting and not failure):
                while waiting and not failure and len(sent) < self.client.concurrency:
                    task = waiting.popleft()
                    sent[pool.submit(self._generate_or_fail, self.post(task, self.named), cancelled)] = task
                for future in wait(sent, return_when=FIRST_COMPLETED).done:
                    task = sent.pop(future)
                    error = future.exception()
                    if isinstance(error, ServerError) and "id" in task.example:
                        error = ServerError(f"example {task.example['id']!r}: {error}")
                    if error:
                        failure = failure or error
                        cancelled.set()
                        continue
                    self.work.generate += 1
                    finished += 1
                    if not self.is_final(future.result()):
                        failed.append(task)
                        self.work.reasons["failed on the server"] += 1
                    yield task, future.result()
                    on_progress(finished / len(tasks))
        finally:
            cancelled.set()
            pool.shutdown(wait=False)
            self.work.retries += self.client.retried - retried
        if failure:
            raise failure
        if failed:
            ids = listed([repr(name) for name in dict.fromkeys(task.example.get("id") for task in failed)])
            warn(
                f"The server answered {len(failed):,} of {count(len(tasks), 'request')} with status 500 each time "
                f"(examples: {ids}). Those outputs are scored as empty, with the finish_reason {FAILED!r}. "
                "They are not stored, so the same call tries them again. The server's log has the cause."
            )

    def is_final(self, record: Any) -> bool:
        return record["finish_reason"] != FAILED

    def _generate_or_fail(self, post: Post, cancelled: threading.Event) -> Record:
        """Generate, or give a failed record if the server keeps answering only this request with a 500."""
        for is_first_try in (True, False):
            try:
                return self._generate(post, cancelled)
            except ServerError as error:
                if error.status != 500:
                    raise
            if is_first_try:  # this raises if the server fails on every request
                self._ask(probing.GREEDY | {"temperature": 1.0})
        return replies.without_text(FAILED)

    def _generate(self, post: Post, cancelled: threading.Event | None = None) -> Record:
        record = self.send(post, cancelled)
        try:
            (record.get("reasoning", "") + record["output"]).encode()
        except UnicodeEncodeError as error:
            raise ServerError(
                f"the reply holds {error.object[error.start]!r}, which is half of a character (a surrogate pair that "
                "was cut). Fix how the server shortens or encodes its text, or drop the example."
            ) from None
        return record

    def read(self, task: Task, record: Any) -> Generation:
        return replies.generation(record, self.profile, starts_in_reasoning=False)

    def describe(self) -> Description:
        return Description(self.identity, self.profile, server=self.kind, named=sorted(self.named))

    def generate(self, input: Any, seed: int | None, parameters: Mapping[str, Any]) -> str:
        given = {name: value for name, value in parameters.items() if value is not None or name == "system"}
        task = Task(as_example(input), space.resolve(given, self.resolver), coerce("seed", seed), is_measured=False)
        for note in self.check([task.setting]):
            warn(note)
        named = space.checked(given, self.resolver)
        candidates = [self.read(each, self._generate(self.post(each, named))) for each in candidate_tasks(task)]
        return outcome_of(task, candidates).served.text

    def with_profile(self, profile: Profile) -> Self:
        backend = copy.copy(self)
        backend._take_profile(profile)
        return backend

    def serving(self, defaults: Setting) -> Callable[[Task], tuple[Any, Any]]:
        def exchange(task: Task) -> tuple[Any, Any]:
            posts = [self.post(each, self.named) for each in candidate_tasks(task)]
            return posts, [self.send(post) for post in posts]

        return exchange

    def close(self) -> None:
        self.client.close()

    @property
    def is_closed(self) -> bool:
        return self.client.is_closed
