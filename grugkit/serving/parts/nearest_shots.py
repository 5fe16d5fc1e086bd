"""Few-shot examples that are looked up for each request: the rows of pool.json whose inputs are nearest to its own."""

import json
from pathlib import Path
from typing import Any

from ..core import FIELD, PARTS, Prompt, require
from ..pool import Pool
from .shots import Shots

POOL_NAME = "pool.json"


class NearestShots(Shots):
    serves = {"nearest_shots"}

    def load(self, folder: Path) -> None:
        super().load(folder)
        if self.profile.get("nearest_shots"):
            self.profile["pool"] = Pool(json.loads((folder / POOL_NAME).read_bytes()))
            self.profile["pool"].nearest([], self.fields(), 1)  # which builds its index

    def fields(self) -> list[str]:
        return list(dict.fromkeys(name for name in FIELD.findall(self.profile.get("template", "{input}")) if name))

    def read_input(self, given: Any) -> dict[str, Any]:
        input = super().read_input(given)
        if not self.profile.get("nearest_shots"):
            return input
        require(self.profile.get("pool"), "nearest_shots needs examples; give the profile a pool, or run a sweep")
        asked = input["fields"] | ({"input": input["messages"]} if "messages" in input else {})
        rows = self.profile["pool"].nearest(asked.values(), self.fields(), self.profile["nearest_shots"])
        input["nearest"] = [self.read_shot(row) for row in reversed(rows)]
        return self.in_turns_if_any_is(input, input["nearest"])

    def compose(self, input: dict[str, Any]) -> Any:
        return super().compose(input | {"shots": [*input["shots"], *input.get("nearest", ())]})

    def render(self, input: dict[str, Any], room: int) -> Prompt:
        """Those that do not fit are left out, the farthest first."""
        prompt = super().render(input, room)
        while len(prompt.ids) > room and input.get("nearest"):
            input = input | {"nearest": input["nearest"][1:]}
            prompt = super().render(input, room)
        return prompt


PARTS.append(NearestShots)
