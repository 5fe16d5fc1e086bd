"""Few-shot examples, which stand between the system prompt and the input."""

from typing import Any

from ..core import PARTS, EndpointHandler


class Shots(EndpointHandler):
    serves = {"shots"}

    def read_input(self, given: Any) -> dict[str, Any]:
        input = super().read_input(given)
        input["shots"] = [self.read_shot(shot) for shot in self.profile.get("shots", [])]
        return self.in_turns_if_any_is(input, input["shots"])

    def read_shot(self, shot: dict[str, Any]) -> dict[str, Any]:
        question = shot
        if isinstance(shot.get("input"), list):
            question = {**shot, "messages": shot["input"]}
        return super().read_input(question) | {"answer": shot["reference"]}

    def in_turns_if_any_is(self, input: dict[str, Any], shots: list[dict[str, Any]]) -> dict[str, Any]:
        if "messages" not in input and any("messages" in shot for shot in shots):
            input["messages"] = [{"role": "user", "content": input["fields"].get("input", "")}]
        return input

    def compose(self, input: dict[str, Any]) -> Any:
        alone = super().compose(input)
        before: list[Any] = []
        for shot in input["shots"]:
            if isinstance(alone, str):
                before.append(self.shot_as_text(shot))
                continue
            turns = super().compose({"messages": [{"role": "user", "content": shot["fields"].get("input")}], **shot})
            before += [turn for turn in turns if turn["role"] != "system"]
            before.append({"role": "assistant", "content": shot["answer"]})
        return super().compose(input | {"before": before})

    def shot_as_text(self, shot: dict[str, Any]) -> str:
        """An answer with no gap of its own gets a space after a cue such as "Summary:", and else a new line."""
        text = self.fill(shot["fields"])
        if text.endswith(" "):
            return text + shot["answer"].removeprefix(" ")
        if text[-1:].isspace() or shot["answer"][:1].isspace():
            return text + shot["answer"]
        if self.profile.get("template", "").endswith(":"):
            return f"{text} {shot['answer']}"
        return f"{text}\n{shot['answer']}"


PARTS.append(Shots)
