"""Serve the handler that lies beside this file, with the tuned defaults of `handler_config.json` filled in.

A request's own values win. The original handler is unchanged, and does all the rest.
"""

import json
import sys
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
LENGTHS = {"max_new_tokens", "max_tokens", "max_length"}
BEAMS = {"num_beams", "length_penalty", "early_stopping"}


def with_parameters(body: Mapping[str, Any], home: Sequence[Any], parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `body` with `parameters` added at `home`, the keys that lead to where this handler reads them."""
    if not home:
        return {**body, **parameters}
    return {**body, home[0]: with_parameters(body.get(home[0]) or {}, home[1:], parameters)}


def _number(value: Any) -> float | None:
    try:
        return float({"true": 1, "false": 0}.get(str(value).lower(), value))
    except (TypeError, ValueError):
        return None


def fill_in(asked: Mapping[str, Any], original: Mapping[str, Any]) -> dict[str, Any]:
    """The tuned defaults, less those that would undo what the request asks for."""
    tuned = dict(original["parameters"])
    sample, temperature, beams = (_number(asked.get(name)) for name in ("do_sample", "temperature", "num_beams"))
    if asked.keys() & LENGTHS:
        tuned = {name: value for name, value in tuned.items() if name not in LENGTHS}
    if sample or (sample is None and temperature and original["temperature_samples"] and (beams or 1) == 1):
        if not original["samples"]:
            tuned = {name: value for name, value in tuned.items() if name not in BEAMS} | original["for_sampling"]
    elif sample is None and "do_sample" in tuned and (temperature == 0 or (beams or 1) > 1):
        tuned["do_sample"] = False
    return tuned | dict(asked)


def complete(data: Any, original: Mapping[str, Any]) -> Any:
    asked = data
    for key in original["home"]:
        asked = asked.get(key) if isinstance(asked, dict) else False
        asked = {} if asked is None else asked
    if not isinstance(asked, dict):
        return data  # the original knows best what to say to this
    asked = {name: value for name, value in asked.items() if value is not None}
    parameters = fill_in(asked, original)
    return with_parameters(data, original["home"], parameters) if parameters else data


class EndpointHandler:
    def __init__(self, path: str = "") -> None:
        here = Path(path or Path(__file__).parent).resolve()
        config = json.loads((here / "handler_config.json").read_bytes())
        if config["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"handler_config.json has format version {config['format_version']}; export the handler again"
            )
        self.original = config["original"]
        folder = Path(self.original["folder"] or here)
        if not folder.is_dir() or any((here / name).is_file() for name in ("config.json", "adapter_config.json")):
            folder = here  # these files were put beside the weights
        source = here / self.original["file"]
        module = sys.modules["original_handler"] = types.ModuleType("original_handler")
        module.__file__ = str(folder / "handler.py")  # it may look for its own files beside itself
        sys.path.insert(0, str(folder))
        exec(compile(source.read_bytes(), source, "exec", dont_inherit=True), vars(module))
        self.handler = module.EndpointHandler(str(folder))

    def __call__(self, data: Any) -> Any:
        return self.handler(complete(data, self.original))
