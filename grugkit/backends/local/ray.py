"""Decoding on Ray: a model for each actor, examples dealt out, results sent back to the process that stores them."""

import contextlib
import itertools
import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any
from unittest import mock

from ...common.messages import count, import_extra, say
from ...common.progress import ProgressCallback
from ...decoding import hardware
from ...decoding.engine import Engine, Work
from ...serving.checkpoint import Checkpoint
from ...serving.jobs import Job
from ...serving.profile import Profile
from ..protocol import Identity, Options
from ..tokens import NO_WORKERS
from .loading import Loaded, read_checkpoint

PROMPTS_A_DEAL = 64
RESTARTS = 3  # for each worker, before the sweep gives up
LOCAL_ONLY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class Worker:
    """Runs in an actor."""

    def __init__(self, identity: dict[str, Any], profile: dict[str, Any], kind: str, max_rows: int | None) -> None:
        self.wanted, self.profile, self.kind, self.max_rows = Identity(**identity), profile, kind, max_rows

    def load(self) -> tuple[Identity, str | None]:
        wanted: Any = self.wanted
        checkpoint = Checkpoint(
            wanted.name,
            Profile.from_dict(self.profile),
            wanted.revision,
            wanted.weights_revision,
            wanted.trust_remote_code,
        )
        device = hardware.device_name(None if wanted.device == "meta" else wanted.device)
        self.loaded = loaded = read_checkpoint(checkpoint, device, hardware.dtype_for(wanted.dtype, device))
        self.engine = Engine(loaded.model, loaded.tokenizer, self.kind, self.max_rows)
        return loaded.identity, loaded.stamp

    def run(self, jobs: Sequence[Job], alone: Sequence[str | None]) -> tuple[dict[int, tuple[int, ...]], Work]:
        if not hasattr(self, "engine"):  # Ray restarted this actor
            self.load()
        self.engine.work = Work()
        return dict(self.engine.run(jobs, alone)), self.engine.work


class Cluster:
    """Stands in for an `Engine`. It holds actors only while open, and opens again for a later `confirm`."""

    def __init__(self, loaded: Loaded, profile: Profile, options: Options) -> None:
        if loaded.identity.name is None:
            raise ValueError(NO_WORKERS)
        self.ray = import_extra("ray", "workers= or cluster=")
        self.identity, self.profile = loaded.identity, profile
        self.kind, self.max_rows, self.workers, self.address, self.gpus = options
        self.actors: list[Any] = []
        self.work = Work()
        self.fallback_reason = Engine(loaded.model, loaded.tokenizer, self.kind).fallback_reason

    @contextlib.contextmanager
    def opened(self) -> Iterator[tuple[Identity, str | None]]:
        """Start the actors. Gives the identity and the stamp that they report."""
        ray, ours = self.ray, not self.ray.is_initialized()
        if ours and self.address:
            ray.init(self.address, logging_level=logging.ERROR)
        elif ours:
            start_local_ray(max(os.cpu_count() or 1, self.workers or 1))
        try:
            self.actors = self._start()
            yield self._agreed()
        finally:
            for actor in self.actors:
                ray.kill(actor)
            self.actors = []
            if ours:
                ray.shutdown()

    def _start(self) -> list[Any]:
        resources, identity = self.ray.cluster_resources(), self.identity
        cards = int(resources.get("GPU", 0))
        on_gpus = identity.device == "cuda" or (identity.device == "meta" and cards > 0)
        places = cards // self.gpus if on_gpus else int(resources.get("CPU", 0))
        nodes = [
            node["Resources"].get("CPU", 0)
            for node in self.ray.nodes()
            if node["Alive"] and node["Resources"].get("CPU")
        ]
        workers = self.workers or (places if on_gpus else len(nodes))
        if not 0 < workers <= places:
            each = count(self.gpus, "GPU") if on_gpus else "a CPU core"
            raise ValueError(f"each worker takes {each}, and the cluster has room for {places}, not {workers or 1}")
        share = (
            {"num_gpus": self.gpus} if on_gpus else {"num_cpus": max(int(min(nodes) // -(-workers // len(nodes))), 1)}
        )
        actor = self.ray.remote(Worker).options(**share, max_restarts=RESTARTS, max_task_retries=RESTARTS)
        return [
            actor.remote(asdict(identity), self.profile.to_dict(), self.kind, self.max_rows) for _ in range(workers)
        ]

    def _agreed(self) -> tuple[Identity, str | None]:
        reports = self._get([actor.load.remote() for actor in self.actors])
        (identity, stamp), own = reports[0], self.identity
        if any(other != identity for other, _ in reports) or own.digest not in (None, identity.digest):
            raise ValueError(
                f"the workers did not all load the same weights on the same kind of device; check {own.name} on each "
                "machine"
            )
        say(f"{count(len(self.actors), 'worker')} loaded {identity.label} in {identity.dtype} on {identity.device}.")
        return identity, stamp

    def _get(self, pending: Any) -> Any:
        try:
            return self.ray.get(pending)
        except self.ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except self.ray.exceptions.RayActorError as error:
            raise RuntimeError(
                f"a worker died more than {RESTARTS} times; what is finished is stored, so the same call resumes"
            ) from error

    def run(
        self, jobs: Sequence[Job], alone: Sequence[str | None], on_progress: ProgressCallback
    ) -> Iterator[tuple[int, tuple[int, ...]]]:
        if not self.actors:
            with self.opened():
                yield from self.run(jobs, alone, on_progress)
            return
        trees: dict[tuple[int, ...], list[int]] = {}
        for index, job in sorted(enumerate(jobs), key=lambda pair: len(pair[1].prompt.ids)):
            trees.setdefault(job.prompt.ids, []).append(index)
        size = min(PROMPTS_A_DEAL, -(-len(trees) // (2 * len(self.actors))))
        whole = list(trees.values())
        deals = deque([*itertools.chain(*whole[start : start + size])] for start in range(0, len(whole), size))
        idle, dealt = list(self.actors), len(deals)
        busy: dict[Any, tuple[Any, list[int]]] = {}
        while deals or busy:
            while deals and idle:
                actor, deal = idle.pop(), deals.popleft()
                busy[actor.run.remote([jobs[index] for index in deal], [alone[index] for index in deal])] = actor, deal
            (ready,), _ = self.ray.wait(list(busy))
            actor, deal = busy.pop(ready)
            done, work = self._get(ready)  # Ray deals a killed actor's work again, once it has restarted
            self.work.add(work)
            for place, tokens in done.items():
                yield deal[place], tokens
            idle.append(actor)
            on_progress(1 - (len(deals) + len(busy)) / dealt)


def start_local_ray(cpus: int) -> Any:
    """A Ray that listens on loopback only and reaches out to nothing.

    Ray has no option for either. It takes the machine's outside address unless clusters are switched off, and its API
    server asks cloud metadata addresses where it runs even with usage statistics off, so that server is not started.
    """
    import ray
    from ray._private import node, ray_constants

    with (
        mock.patch.dict(os.environ, LOCAL_ONLY),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(node.Node, "start_api_server"),
    ):
        return ray.init("local", num_cpus=cpus, include_dashboard=False, logging_level=logging.ERROR)
