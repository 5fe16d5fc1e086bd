"""Few-shot examples that are looked up for each request: the rows of pool.json whose inputs are nearest to its own."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..handler import Config, Input, Prompt, require, template_fields
from .bm25 import FewShotIndex

POOL_NAME = "pool.json"


def read_pool(folder: Path, profile: dict[str, Any]) -> FewShotIndex:
    pool = FewShotIndex(json.loads((folder / POOL_NAME).read_bytes()))
    pool.nearest([], template_fields(profile), 1)  # which builds its index
    return pool


def nearest_shots(config: Config, input: Input) -> list[dict[str, Any]]:
    """The pool's examples for this input, the nearest last."""
    require(config.pool, "nearest_shots needs examples; give the profile a pool, or run a sweep")
    asked = input.fields | ({"input": input.messages} if input.messages else {})
    return config.pool.nearest(asked.values(), template_fields(config.profile), config.profile["nearest_shots"])[::-1]


def with_nearest_shots(render: Callable[[Input], Prompt], config: Config, asked: Input, most: int) -> Callable:
    """As `render`, with the examples that are nearest to `asked`. Those that do not fit go, the farthest first."""
    nearest = nearest_shots(config, asked)

    def render_what_fits(input: Input) -> Prompt:
        for first in range(len(nearest)):
            prompt = render(input._replace(shots=[*input.shots, *nearest[first:]]))
            if len(prompt.ids) <= most:
                return prompt
        return render(input)

    return render_what_fits
