"""Removing the white space around an input and around a reply."""

from typing import Any

from ..core import PARTS, EndpointHandler, Job


class Stripping(EndpointHandler):
    serves = {"strip_input", "strip_output"}

    def read_input(self, given: Any) -> dict[str, Any]:
        input = super().read_input(given)
        if self.profile.get("strip_input"):
            input["fields"] = {name: text.strip() for name, text in input["fields"].items()}
        return input

    def read(self, job: Job, tokens: Any) -> dict[str, Any]:
        values = super().read(job, tokens)
        if self.profile.get("strip_output"):
            values |= {"text": values["text"].strip(), "answer": values["answer"].strip()}
        return values


PARTS.append(Stripping)
