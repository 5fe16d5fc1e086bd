"""The presence and frequency penalties, which transformers lacks."""

from ..core import PARTS, Handler, Job, Setting
from ..penalties import PENALTIES, penalised


class Penalties(Handler):
    serves = set(PENALTIES)

    def arguments(self, job: Job) -> Setting:
        return penalised(super().arguments(job), self.start(job.prompt))


PARTS.append(Penalties)
