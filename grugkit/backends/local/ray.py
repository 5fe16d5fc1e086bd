"""Decoding on Ray: each actor loads the model and decodes chunks of jobs. This process stores what they send back."""

import contextlib
import itertools
import logging
import math
import os
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from ...common.messages import count, import_extra, say
from ...common.patching import replaced
from ...common.progress import ProgressCallback
from ...common.work import Work
from ...decoding import hardware
from ...decoding.engine import Engine
from ...profiles.profile import Profile
from ...serving.handler import Job
from ..backend import Options
from ..description import Identity
from ..tokens import NO_WORKERS
from .loading import Loaded, read_checkpoint

PROMPTS_A_CHUNK = 64
RESTARTS = 3  # for each worker, before the sweep gives up
LOCAL_ONLY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class Worker:
    """A Ray actor that holds a copy of the model."""

    def __init__(self, identity: Identity, profile: Profile, options: Options) -> None:
        self.wanted = identity
        self.profile = profile
        self.options = options

    def load(self) -> tuple[Identity, str | None]:
        wanted = self.wanted
        checkpoint = wanted.checkpoint(self.profile)
        device = hardware.device_name(None if wanted.device == "meta" else wanted.device)
        loaded = read_checkpoint(checkpoint, device, hardware.dtype_for(wanted.dtype, device))
        self.model = loaded.model  # the engine holds it only weakly
        self.engine = Engine(self.model, loaded.tokenizer, self.options.engine, self.options.max_rows)
        return loaded.identity, loaded.weights_fingerprint

    def run(self, jobs: Sequence[Job], alone: Sequence[str | None]) -> tuple[dict[int, tuple[int, ...]], Work]:
        if not hasattr(self, "engine"):  # Ray restarted this actor
            self.load()
        self.engine.work = Work()
        return dict(self.engine.run(jobs, alone)), self.engine.work


class Cluster:
    """Runs jobs on workers, as an `Engine` does here. It holds actors only while open, and can open again."""

    def __init__(self, loaded: Loaded, profile: Profile, options: Options) -> None:
        if loaded.identity.name is None:
            raise ValueError(NO_WORKERS)
        self.ray = import_extra("ray", "workers= or cluster=")
        self.identity = loaded.identity
        self.profile = profile
        self.options = options
        self.actors: list[Any] = []
        self.work = Work()
        self.fallback = Engine(loaded.model, loaded.tokenizer, options.engine).fallback

    @contextlib.contextmanager
    def opened(self) -> Iterator[tuple[Identity, str | None]]:
        """Start the actors. Gives the identity and the fingerprint of the weights that they report."""
        ray = self.ray
        was_running = ray.is_initialized()
        if not was_running:
            if self.options.cluster:
                ray.init(self.options.cluster, logging_level=logging.ERROR)
            else:
                start_local_ray(max(os.cpu_count() or 1, self.options.workers or 1))
        try:
            self.actors = self._start()
            yield self._load_everywhere()
        finally:
            for actor in self.actors:
                ray.kill(actor)
            self.actors = []
            if not was_running:
                ray.shutdown()

    def _start(self) -> list[Any]:
        options = self.options
        resources = self.ray.cluster_resources()
        gpus = int(resources.get("GPU", 0))
        on_gpus = self.identity.device == "cuda" or (self.identity.device == "meta" and gpus > 0)
        if on_gpus:
            room = gpus // options.gpus_per_worker
            workers = options.workers or room
            each_takes = count(options.gpus_per_worker, "GPU")
            share = {"num_gpus": options.gpus_per_worker}
        else:
            cores = [node["Resources"].get("CPU") for node in self.ray.nodes() if node["Alive"]]
            cores = [number for number in cores if number]
            room = int(resources.get("CPU", 0))
            workers = options.workers or len(cores)
            each_takes = "a CPU core"
        if not 0 < workers <= room:
            raise ValueError(f"each worker takes {each_takes}, and the cluster has room for {room}, not {workers or 1}")
        if not on_gpus:
            workers_per_node = math.ceil(workers / len(cores))
            share = {"num_cpus": max(int(min(cores) // workers_per_node), 1)}
        actor = self.ray.remote(Worker).options(**share, max_restarts=RESTARTS, max_task_retries=RESTARTS)
        return [actor.remote(self.identity, self.profile, options) for _ in range(workers)]

    def _load_everywhere(self) -> tuple[Identity, str | None]:
        reports = self._get([actor.load.remote() for actor in self.actors])
        identity, weights_fingerprint = reports[0]
        if any(other != identity for other, _ in reports) or self.identity.digest not in (None, identity.digest):
            raise ValueError(
                "the workers did not all load the same weights on the same kind of device; check "
                f"{self.identity.name} on each machine"
            )
        say(
            f"{count(len(self.actors), 'worker')} loaded {identity.label} in {identity.precision} on {identity.device}."
        )
        return identity, weights_fingerprint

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
        waiting = deque(self._chunks(jobs))
        total = len(waiting)
        idle = list(self.actors)
        busy: dict[Any, tuple[Any, list[int]]] = {}
        while waiting or busy:
            while waiting and idle:
                actor = idle.pop()
                chunk = waiting.popleft()
                pending = actor.run.remote([jobs[index] for index in chunk], [alone[index] for index in chunk])
                busy[pending] = (actor, chunk)
            (ready,), _ = self.ray.wait(list(busy))
            actor, chunk = busy.pop(ready)
            finished, work = self._get(ready)  # Ray runs a killed actor's chunk again, once it has restarted
            self.work.add(work)
            for position, tokens in finished.items():
                yield chunk[position], tokens
            idle.append(actor)
            on_progress(1 - (len(waiting) + len(busy)) / total)

    def _chunks(self, jobs: Sequence[Job]) -> list[list[int]]:
        """The jobs' indices, shortest prompts first. Jobs with one prompt stay together, since they share work."""
        by_prompt: dict[tuple[int, ...], list[int]] = {}
        for index, job in enumerate(jobs):
            by_prompt.setdefault(job.prompt.ids, []).append(index)
        groups = [by_prompt[ids] for ids in sorted(by_prompt, key=len)]
        size = min(PROMPTS_A_CHUNK, math.ceil(len(groups) / (2 * len(self.actors))))
        return [list(itertools.chain(*groups[start : start + size])) for start in range(0, len(groups), size)]


def start_local_ray(cpus: int) -> Any:
    """A Ray that listens on loopback only and reaches out to nothing.

    Ray has no option for either. It takes the machine's outside address unless clusters are switched off, and its API
    server asks cloud metadata addresses where it runs even with usage statistics off, so that server is not started.
    """
    import ray
    from ray._private import node, ray_constants

    environment = dict(os.environ)
    os.environ.update(LOCAL_ONLY)
    try:
        with (
            replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),
            replaced(node.Node, "start_api_server", lambda *_, **__: None),
        ):
            return ray.init("local", num_cpus=cpus, include_dashboard=False, logging_level=logging.ERROR)
    finally:
        os.environ.clear()
        os.environ.update(environment)
