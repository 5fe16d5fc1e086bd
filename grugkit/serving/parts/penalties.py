"""The presence and frequency penalties, which transformers lacks."""

from ..core import PARTS, EndpointHandler, Job, Setting
from ..penalties import PENALTIES, penalised


class Penalties(EndpointHandler):
    serves = set(PENALTIES)

    def arguments(self, job: Job) -> Setting:
        return penalised(super().arguments(job), self.start(job.prompt))


PARTS.append(Penalties)
