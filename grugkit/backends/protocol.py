"""The interface between a sweep and whatever writes text. Tasks go in and generations come out, as text."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from ..common.progress import ProgressCallback, no_progress
from ..serving.checkpoint import Checkpoint
from ..serving.parameters import Setting
from ..serving.profile import Profile, Resolver
from ..space import Grid

ENGINES = ("auto", "tree", "generate")


@dataclass(frozen=True)
class Identity:
    """Which model this is and how it runs. An export records it, and its handler loads by it."""

    name: str | None  # a Hub id or a folder; None for a model that was already in memory
    dtype: str
    device: str  # or a server's URL
    architecture: str
    revision: str | None = None
    weights_revision: str | None = None
    digest: str | None = None
    adapter: bool = False
    trust_remote_code: bool = False
    quantize: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Store keys hold this, so a field that the first two releases lack is left out while it is not in use."""
        return {name: value for name, value in asdict(self).items() if name != "quantize" or value}

    @property
    def precision(self) -> str:
        if self.quantize:
            return f"{self.quantize} and {self.dtype}"
        return self.dtype

    @property
    def label(self) -> str:
        if self.name == self.device:
            return self.device
        if "://" in self.device:
            return f"{self.name} at {self.device}"
        if self.name is None:
            return f"{self.architecture} in memory"
        if self.revision:  # a Hub id
            return self.name
        return Path(self.name).name

    @property
    def rounds_in_batches(self) -> bool:
        """A batch rounds differently from a single request, which changes the text in 16 bits or fewer."""
        return self.dtype != "float32" or bool(self.quantize)

    def checkpoint(self, profile: Profile, name: str | None = None) -> Checkpoint:
        """This model's files at its pinned revisions. With `name`, those that a handler would load from there."""
        return Checkpoint(str(name or self.name), profile, self.revision, self.weights_revision, self.trust_remote_code)


@dataclass(frozen=True, eq=False)
class Task:
    """One example under one setting and seed. A back end makes one generation of it, whatever its `candidates`."""

    example: Mapping[str, Any]  # its columns
    setting: Setting
    seed: int | None = None
    as_served: bool = False  # by itself, as a request runs, wherever a batch could change the text


class Generation(NamedTuple):
    text: str  # what is scored: the answer, without any reasoning
    finish_reason: str  # "eos", "stop", "length", "content_filter" or "unknown"
    new_tokens: int
    record: Any  # JSON for the store, which only `Backend.restore` reads
    think_cut_off: bool | None = None  # None where no reasoning is expected
    think: str = ""
    prompt_tokens: int | None = None  # None where that is not known


class Options(NamedTuple):
    """How one sweep wants its tasks run."""

    engine: str = "auto"
    max_rows: int | None = None
    workers: int | None = None
    cluster: str | None = None
    gpus_per_worker: int = 1


class Memory(Protocol):
    """What a back end may ask of the store."""

    def generations(self, keys: Iterable[str]) -> dict[str, Any]: ...

    def probe_answers(self, server: str) -> list[Any]: ...

    def add_probe_answer(self, server: str, answer: Any) -> None: ...


class Backend(Protocol):
    """What a sweep needs of a model. `local`, `own_handler` and `remote` each provide it."""

    identity: Identity
    profile: Profile
    resolver: Resolver
    prompt_columns: list[str]  # those of an example that reach its prompt beside `input`, if it has them
    knows_finish_reasons: bool

    # Planning

    def default_space(self, resolver: Resolver) -> list[Grid]: ...

    def check_settings(
        self, settings: Sequence[Setting], axes: Sequence[str], stated: Collection[str] = ()
    ) -> list[str]:
        """Refuse settings that would not be applied. Returns what else the user should know.

        `axes` are the names in the space, and `stated` those in the user's baseline.
        """

    def for_sweep(self, options: Options) -> Self:
        """The same model under these options, with a count of work of its own. It starts nothing."""

    def shortens(self, task: Task) -> bool:
        """Whether the input loses text to fit the prompt. Refuses an example that gives no prompt."""

    def batches(self, task: Task) -> bool:
        """Whether the task would share a batch with others. Refuses one that the sweep's options rule out."""

    # Generating

    def opened(self) -> AbstractContextManager[None]:
        """Holds whatever runs the tasks, such as workers. Keys and the description are final once it is open."""

    def run(
        self, tasks: Sequence[Task], on_progress: ProgressCallback = no_progress
    ) -> Iterator[tuple[Task, Generation]]:
        """Each task with its generation, as it finishes. One that does not fit in memory is left out.

        `on_progress` hears how much of the work is done, also while nothing finishes.
        """

    # Storing

    def fingerprint(self) -> str:
        """A hash of all that decides a generation, apart from its task."""

    def key(self, task: Task) -> str:
        """Its key in the store: equal for tasks with equal generations, in every release."""

    def earlier_key(self, task: Task) -> str | None:
        """Its key from the releases in which a stop string also ended reasoning, if that is another one."""

    def recognise(self, store: Memory, tasks: Sequence[Task]) -> list[str]:
        """Settle which stored generations are this model's. Returns what the user should know of that."""

    def restore(self, task: Task, record: Any) -> Generation: ...

    def work(self) -> dict[str, Any]:
        """How the generations so far came about, for `Results.work`."""

    def describe(self) -> dict[str, Any]:
        """What a run keeps of its model: enough for `deployment_of` to export without it."""


class ModelBackend(Backend, Protocol):
    """What `Model`, `Results.latency` and an export's checks need besides."""

    builds_prompts: bool  # by its profile, so that another profile gives other prompts

    @property
    def is_closed(self) -> bool: ...

    def generate(self, input: Any, seed: int | None, parameters: Mapping[str, Any]) -> str: ...

    def prompt(self, input: Any) -> str: ...

    def with_profile(self, profile: Any) -> "ModelBackend": ...

    def close(self) -> None: ...

    def request(self, task: Task) -> dict[str, Any]:
        """The body that a client would send to an export of the task's setting."""

    def serving(self, defaults: Setting) -> Callable[[dict[str, Any]], Any]:
        """What an export with these defaults would do with a request."""


class Deployment(Protocol):
    """How a described model is exported. It needs no weights, so it also serves a reopened run."""

    defaults_from: str  # where the user would say that the baseline comes from

    def knows(self, setting: Setting) -> bool:
        """False if only the live back end can work out how to serve this setting."""

    def stage(self, setting: Setting, staged: Path, folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
        """Write the files for `folder` into `staged`.

        Returns further sections for the config, and the digests of files in `folder` that may give way.
        """
