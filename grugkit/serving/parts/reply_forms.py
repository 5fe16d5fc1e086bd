"""Replies with other fields than `generated_text`, and in other shapes than a list."""

import contextlib
from typing import Any

from ..core import PARTS, EndpointHandler, Job, Prompt, Setting


class ReplyForms(EndpointHandler):
    serves = {"reply", "reply_in_list", "batch_key"}

    def __call__(self, data: Any) -> Any:
        replies = super().__call__(data)
        _, is_list = self.inputs(data)
        if is_list and self.profile.get("batch_key"):
            return {self.profile["batch_key"]: replies}
        if is_list or self.profile.get("reply_in_list", True):
            return replies
        return replies[0]

    def job(self, prompt: Prompt, setting: Setting, seed: int | None = None) -> Job:
        setting = {name: value for name, value in setting.items() if name != "return_full_text"}
        return super().job(prompt, setting, seed)

    def read(self, job: Job, tokens: Any) -> dict[str, Any]:
        values: dict[str, Any] = {"think": "", "new_tokens": len(tokens)} | super().read(job, tokens)
        if "full_text" in self.profile.get("reply", {}).values():
            values["full_text"] = job.prompt.text + self.decode(job, tokens)
            if self.profile.get("strip_output"):
                values["full_text"] = values["full_text"].strip()
        return values

    def answer(self, job: Job, setting: Setting) -> dict[str, Any]:
        values = super().answer(job, setting)
        if not setting.get("return_full_text"):
            values.pop("full_text", None)
        return values

    def reply(self, values: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
        requested = self.profile["defaults"].get("max_new_tokens")
        if "max_new_tokens" not in self.profile.get("locked", {}):
            with contextlib.suppress(ValueError, OverflowError):  # it was not sent
                requested = int(float(str(self.sent(data).get("max_new_tokens"))))  # as it was before any clamp
        return super().reply(values | {"requested_new_tokens": requested}, data)


PARTS.append(ReplyForms)
