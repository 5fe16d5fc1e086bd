"""Greedy decoding that guesses several tokens at a time from the prompt, which is quicker where a reply quotes it."""

from typing import Any

import torch

from ..core import PARTS, Job, Prompt, Setting
from .shortcuts import Shortcuts

LOOKUP = "prompt_lookup_num_tokens"


class PromptLookup(Shortcuts):
    serves = {LOOKUP}

    def job(self, prompt: Prompt, setting: Setting, seed: int | None = None) -> Job:
        """A wrong guess is taken back, which a sliding window or a recurrent state cannot do in every version."""
        job = super().job(prompt, {name: value for name, value in setting.items() if name != LOOKUP}, seed)
        if setting.get(LOOKUP) and self.takes_shortcuts(job) and self.is_within("full_attention_up_to", job):
            job.keywords["lookup"] = setting[LOOKUP]
        return job

    def arguments(self, job: Job) -> Setting:
        arguments = super().arguments(job)
        arguments.pop("lookup", None)
        return arguments

    def call_model(self, job: Job, ids: torch.Tensor, mask: torch.Tensor, arguments: Setting) -> Any:
        """transformers tests only the last of the tokens that a step adds, so a reply could run past its end."""
        guesses = job.keywords.get("lookup")
        if not guesses or len(ids) > 1:
            return super().call_model(job, ids, mask, arguments)
        criteria = arguments["stopping_criteria"]
        start = self.start(job.prompt)

        def has_stopped(output: torch.Tensor, scores: Any, **options: Any) -> torch.Tensor:
            ends = range(start + 1, output.shape[1] + 1)[-guesses - 1 :]
            stopped = any(has_ended(output[:, :end], None)[0] for end in ends for has_ended in criteria)
            return torch.tensor([stopped], device=output.device)

        output = super().call_model(job, ids, mask, arguments | {LOOKUP: guesses, "stopping_criteria": [has_stopped]})
        return self.up_to_its_end(job, output[:, : start + job.keywords["max_new_tokens"]], criteria)


PARTS.append(PromptLookup)
