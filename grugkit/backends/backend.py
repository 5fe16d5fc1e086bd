"""The interface between a sweep and whatever generates text. Tasks go in, and generations come out."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from ..common.progress import ProgressCallback, no_progress
from ..common.work import Fallback, Work
from ..profiles.profile import Profile
from ..profiles.resolver import Resolver
from ..serving.handler import Setting
from .description import Description, Identity

if TYPE_CHECKING:
    from ..tuning.store import Store

ENGINES = ("auto", "tree", "generate")
FAILED = "error"  # the finish reason of a request that a server could not answer


@dataclass(frozen=True, eq=False)
class Task:
    """One example under one setting and seed. A back end makes one generation of it, whatever its `candidates`."""

    example: Mapping[str, Any]  # its columns
    setting: Setting
    seed: int | None = None
    as_served: bool = False  # by itself, as a request runs, wherever a batch could change the text
    is_measured: bool = True  # so that a copy of its input must not be among its few-shot examples


class Generation(NamedTuple):
    text: str  # what is scored: the answer, without any reasoning
    finish_reason: str  # "eos", "stop", "length", "content_filter", "error" or "unknown"
    new_tokens: int
    think_cut_off: bool | None = None  # None where no reasoning is expected
    think: str = ""
    prompt_tokens: int | None = None  # None where that is not known
    cached_tokens: int = 0  # those of them in the prefix that an export keeps a KV cache of
    confidence: float | None = None  # the probability of the answer under `calibrate`


class Options(NamedTuple):
    """How one sweep wants its tasks run."""

    engine: str = "auto"
    max_rows: int | None = None
    workers: int | None = None
    cluster: str | None = None
    gpus_per_worker: int = 1
    named: Collection[str] = ()  # the parameters that it sets


class Backend(ABC):
    """A model with the code that serves it. `local`, `own_handler` and `remote` provide it."""

    identity: Identity
    profile: Profile
    resolver: Resolver
    prompt_columns: list[str]  # those of an example that reach its prompt beside `input`, if it has them
    fingerprint: str  # a hash of all that decides a generation, apart from its task
    work: Work  # how this sweep's generations came about
    builds_prompts = True  # by its profile, so that another profile gives other prompts
    knows_finish_reasons = True
    runs_in_batches = True  # of ours, unless `fallback` says that a task runs alone
    sees_chat_template = True  # so that it knows whether `thinking_switch` works
    context: int | None = None  # the most tokens of a prompt and its reply together, where that is known
    tunable: Collection[str] | None = None  # the only parameters that it takes, if it does not take all

    # For a sweep

    @abstractmethod
    def check_settings(self, settings: Sequence[Setting], axes: Sequence[str], stated: Collection[str]) -> list[str]:
        """Refuse settings that would not be applied. Returns what else the user should know.

        `axes` are the names in the space, and `stated` those in the user's baseline.
        """

    @abstractmethod
    def for_sweep(self, options: Options) -> Self:
        """The same model under these options, with a count of work of its own. It starts nothing."""

    def opened(self) -> contextlib.AbstractContextManager[None]:
        """Start whatever runs the tasks, such as workers. Keys and the description are final once it is open."""
        return contextlib.nullcontext()

    @abstractmethod
    def shortens(self, task: Task) -> bool:
        """Whether the input is truncated to fit the prompt. Refuses an example that gives no prompt."""

    def fallback(self, task: Task) -> Fallback | None:
        """Why the task would leave our decode tree, if there is one. Refuses one that the sweep's options rule out."""
        return None

    @abstractmethod
    def run(self, tasks: Sequence[Task], on_progress: ProgressCallback = no_progress) -> Iterator[tuple[Task, Any]]:
        """Yield each task as it finishes, with a record of its generation as JSON data.

        One that does not fit in memory is left out. `on_progress` hears how much is done, also while nothing finishes.
        """

    def is_final(self, record: Any) -> bool:
        """Whether to store this record. If not, a later sweep tries its task again."""
        return True

    @abstractmethod
    def read(self, task: Task, record: Any) -> Generation: ...

    @abstractmethod
    def key(self, task: Task) -> str:
        """The task's key in the store: equal for tasks with equal generations, in every release."""

    @abstractmethod
    def recognise(self, store: "Store", tasks: Sequence[Task]) -> list[str]:
        """Decide which stored generations came from this model. Returns any warnings about that."""

    @abstractmethod
    def describe(self) -> Description: ...

    def prompt_of(self, task: Task) -> str:
        """The text that the model reads for this task."""
        return self.prompt(task.example["input"])

    def count_tokens(self, text: str) -> int:
        """The tokens of a text. Without a tokenizer this is an upper estimate, of three bytes to a token."""
        return len(text.encode()) // 3 + 1

    def added_tokens(self) -> list[str]:
        """The tokenizer's added tokens, as far as they are known."""
        return []

    def guesses_length(self, origin: str) -> bool:
        """Whether a default `max_new_tokens` from this layer of the resolver is one that nobody chose."""
        return origin == "transformers"

    def hides_length(self, origin: str) -> bool:
        """Whether a default from this layer stands for a length that the back end serves and does not tell."""
        return False

    def check_exportable(self, settings: Sequence[Setting]) -> None:
        """Refuse settings that a sweep can run on this back end, but that it could not serve by itself."""
        return

    def detected_think_tags(self) -> Sequence[str]:
        """The tags between which the model seems to reason, whatever its profile says."""
        return ()

    def thinking_switch(self) -> Mapping[str, Any] | None:
        """The chat options under which the model reasons least, or {}. None if its thinking is off already."""
        return {}

    # For `Model`

    @abstractmethod
    def generate(self, input: Any, seed: int | None, parameters: Mapping[str, Any]) -> str: ...

    @abstractmethod
    def prompt(self, input: Any) -> str: ...

    @abstractmethod
    def with_profile(self, profile: Profile) -> Self: ...

    @abstractmethod
    def serving(self, defaults: Setting) -> Callable[[Task], tuple[Any, Any]]:
        """A function that gives the request for a task to an export with these defaults, and its reply."""

    def save(self, folder: Path) -> None:
        """Write out a model that is only in memory, and so has no name to be loaded by."""
        raise NotImplementedError(f"{self.identity.label} is loaded by its name")

    @abstractmethod
    def close(self) -> None: ...

    @property
    @abstractmethod
    def is_closed(self) -> bool: ...
