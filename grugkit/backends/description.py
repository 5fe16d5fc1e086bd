"""What a run keeps of its model: enough to export a setting without it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..profiles.profile import Profile
from ..serving.handler import Setting
from .checkpoint import Checkpoint

HANDLER = "handler"  # as a kind of server, an Inference Endpoint; as a target, a handler.py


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
        """The fields as store keys hold them, with `quantize` only where it is in use."""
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
        """Whether a batch's rounding can change the text, as it does in 16 bits or fewer."""
        return self.dtype != "float32" or bool(self.quantize)

    def checkpoint(self, profile: Profile, name: str | None = None) -> Checkpoint:
        """This model's files at its pinned revisions. With `name`, those that a handler would load from there."""
        revisions = (self.revision, self.weights_revision)
        return Checkpoint(str(name or self.name), profile.to_dict(), *revisions, self.trust_remote_code)


@dataclass(frozen=True)
class Original:
    """A handler.py of the user's own. docs/formats.md explains the fields that its export's config repeats."""

    source: str  # its file
    digest: str
    folder: str
    home: list[str | int]
    temperature_samples: bool
    for_sampling: Setting
    sample_request: Any
    earlier_parameters: Setting  # of the export that it is, if it is one
    requests: dict[str, Setting]  # for each setting that was checked, the parameters that its requests carry
    fields: list[Any] = field(default_factory=list)
    call_metadata: dict[str, Any] = field(default_factory=dict)  # on its call of `generate`, for `Overrides`


@dataclass(frozen=True)
class Description:
    """A model as a run records it. A field is None if it does not apply, or was not recorded."""

    model: Identity
    profile: Profile
    token_ids: Setting = field(default_factory=dict)
    # A model under a profile
    for_handler: dict[str, Any] | None = None  # the `model` and the `tokenizer` of its handler's config
    tokenizer: str | None = None  # a fingerprint
    chats: bool | None = None  # whether it has a chat template
    quantiser: str | None = None
    attention: str | None = None
    weights_bytes: int | None = None
    stand_in: bool = False
    # A handler of the user's own
    original: Original | None = None
    # A server
    server: str | None = None  # its kind
    named: list[str] = field(default_factory=list)  # the parameters that every request to a handler sets
    form: Any = None
    refused: list[str] = field(default_factory=list)  # fields of a request that it does not take

    @property
    def hides_prompts(self) -> bool:
        """Whether a handler that grugkit did not write builds them, here or behind a URL."""
        return bool(self.original) or self.server == HANDLER

    @property
    def takes_a_profile(self) -> bool:
        """Whether the user can change how its replies are read, by giving it another profile."""
        return not self.original

    @property
    def tells_stop_from_eos(self) -> bool:
        """Whether its finish reasons tell a stop string from the end token. Not every server's do."""
        return not self.server

    @property
    def handler_digest(self) -> str | None:
        """The hash of the user's own handler.py, if that serves the model."""
        return self.original.digest if self.original else None

    @property
    def sources_of_defaults(self) -> dict[str, str]:
        """What to call the layers of the resolver that this back end fills."""
        return {
            "profile": "the handler" if self.original else "the profile",
            "generation config": "the server's usual values" if self.server else "generation config",
        }

    def on_work(self, work: dict[str, Any]) -> str:
        """Say where a run's new generations came from."""
        if self.server:
            return f"{work['generate']:,} from {self.model.device} (retries: {work['retries']:,})"
        return f"{work['tree']:,} on the decode tree, {work['generate']:,} through plain generate"

    @property
    def profile_for_a_server(self) -> Profile:
        """The profile, with `chat=False` if the measured tokenizer had no chat template. A server cannot know that."""
        if self.chats is False:
            return self.profile.replace(chat=False)
        return self.profile
