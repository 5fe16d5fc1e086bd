"""The sweeps that are measured, the clock, and the plain loop that grugkit is held against."""

import argparse
import contextlib
import os
import platform
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
import transformers

import grugkit as gk

SMOL, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"
SUMMARIZE = "Summarize this abstract in one sentence: {input}"
SHARED = {"repetition_penalty": [1.0, 1.1, 1.2], "max_new_tokens": [32, 64]}
REFERENCE = [
    {**SHARED, "num_beams": [1, 2, 4], "early_stopping": [True]},
    {**SHARED, "temperature": [0.3, 0.7, 1.0], "top_k": [50], "top_p": [0.95]},
]
SAMPLING = [{"temperature": [0.3, 0.6, 0.8, 1.0], "top_p": [0.8, 0.9, 1.0], "top_k": [50], "max_new_tokens": [64]}]
CANDIDATES = [{"temperature": [0.7], "candidates": [4, 8, 16], "select": ["consensus", "vote"], "max_new_tokens": [48]}]
EXTRACT = (
    'Extract the rating as JSON with the keys "title", "rating", "out_of" (6 or null) and "unit" ("points", "stars" or '
    "null).\n\n{input}"
)
RATING = {
    "type": "object",
    "properties": {
        "title": {"type": "string"},
        "rating": {"type": "integer", "minimum": 0, "maximum": 5},
        "out_of": {"enum": [6, None]},
        "unit": {"enum": ["points", "stars", None]},
    },
    "required": ["title", "rating", "out_of", "unit"],
    "additionalProperties": False,
}
# Four ratings do not fit in 48 tokens, so every output is as long as one without the schema is made to be.
RATINGS = [{"json_schema": [{"type": "array", "items": RATING, "minItems": 4}], "max_new_tokens": [48]}]
FOUR_PENALTIES = [{"repetition_penalty": [1.0, 1.05, 1.1, 1.2], "max_new_tokens": [12]}]
BAD_WORDS = [{"bad_words_ids": [[[260], [253, 1048]]], "repetition_penalty": [1.0, 1.2], "max_new_tokens": [32]}]
OWN_HANDLER = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

class EndpointHandler:
    def __init__(self, path):
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPE).to(DEVICE)

    def __call__(self, data):
        messages = [*OPENING, {"role": "user", "content": TEMPLATE.format(input=data["inputs"])}]
        inputs = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = self.model.generate(**inputs.to(DEVICE), **{"max_new_tokens": 32, **data.get("parameters", {})})
        new_tokens = output[0, inputs["input_ids"].shape[1] :]
        return [{"generated_text": self.tokenizer.decode(new_tokens, skip_special_tokens=True)}]
"""


class Case(NamedTuple):
    model: str
    file: str
    template: str
    space: list[dict[str, list[Any]]]
    nearest_shots: int = 0

    @property
    def baseline(self) -> dict[str, Any]:
        return {name: values[0] for name, values in self.space[0].items()}


CASES = {
    "reference": Case(SMOL, "scitldr.jsonl", SUMMARIZE, REFERENCE),
    "sampling": Case(SMOL, "gsm8k.jsonl", "{input}", SAMPLING),
    "single": Case(SMOL, "scitldr.jsonl", SUMMARIZE, [{"max_new_tokens": [64]}]),
    "fallback": Case(SMOL, "scitldr.jsonl", SUMMARIZE, BAD_WORDS),
    "t5": Case(T5, "scitldr.jsonl", SUMMARIZE, REFERENCE),
    "candidates": Case(SMOL, "scitldr.jsonl", SUMMARIZE, CANDIDATES),
    "schema": Case(SMOL, "snips_ratings.jsonl", EXTRACT, RATINGS),
    "shots": Case(SMOL, "xquad_en.jsonl", "{input}", FOUR_PENALTIES, nearest_shots=2),
}


def without(case: Case, *names: str) -> Case:
    return case._replace(
        space=[{name: values for name, values in grid.items() if name not in names} for grid in case.space]
    )


def add_data_option(parser: argparse.ArgumentParser) -> None:
    help = "a folder with the public sets, any file of examples, or a bundled set (default: %(default)s)"
    parser.add_argument("--data", default="summaries", help=help)


def examples_for(case: Case, data: str, rows: int) -> pd.DataFrame:
    return gk.read_examples(Path(data, case.file) if Path(data).is_dir() else data)[:rows]


def profile_for(case: Case, data: str, rows: int) -> gk.Profile:
    """Any shots come from the examples that are not swept."""
    if not case.nearest_shots:
        return gk.Profile(template=case.template)
    pool = as_shots(examples_for(case, data, rows + 300)[rows:])
    return gk.Profile(template=case.template, nearest_shots=case.nearest_shots, pool=pool)


def as_shots(examples: pd.DataFrame) -> list[dict[str, str]]:
    return [{"input": row.input, "reference": row.references[0]} for row in examples.itertuples()]


def write_own_handler(folder: Path, model: Any, opening: Sequence[dict[str, str]] = ()) -> None:
    """A handler.py as people write it, with the model's template after these turns."""
    identity = model.identity
    names = {"MODEL": identity.name, "DTYPE": identity.dtype, "DEVICE": identity.device}
    names |= {"TEMPLATE": model.profile.template, "OPENING": list(opening)}
    constants = "".join(f"{name} = {value!r}\n" for name, value in names.items())
    (folder / "handler.py").write_text(constants + OWN_HANDLER)


def machine() -> str:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    return f"{platform.machine()}, {os.cpu_count()} cores, {gpu}; {versions}"


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclass
class Meter:
    seconds: float = 0.0
    in_forward: float = 0.0
    positions: int = 0
    calls: int = 0
    peak: int = 0  # bytes on the GPU

    @property
    def host(self) -> float:
        return self.seconds - self.in_forward

    def __str__(self) -> str:
        work = f"{self.seconds:7.1f} s, {self.positions:9,} token positions in {self.calls:,} forward calls"
        return f"{work}, {self.host / self.seconds:.0%} outside them" + f", peak {self.peak / 1e9:.1f} GB" * bool(
            self.peak
        )


@contextlib.contextmanager
def metered(model: Any) -> Iterator[Meter]:
    """On a GPU, forward calls are timed by events in its queue, so that measuring never makes the host wait."""
    meter, hooks, marks, on_gpu = Meter(), [], [], model.device.type == "cuda"

    def mark(*_: Any) -> None:
        marks.append(torch.cuda.Event(enable_timing=True) if on_gpu else time.perf_counter())
        if on_gpu:
            marks[-1].record()

    def enter(_: Any, args: Any, keywords: Any) -> None:
        ids = next(x for x in (keywords.get("decoder_input_ids"), keywords.get("input_ids"), *args) if x is not None)
        meter.positions, meter.calls = meter.positions + ids.numel(), meter.calls + 1
        mark()

    for module in [model, model.get_encoder()] if model.config.is_encoder_decoder else [model]:
        hooks.append(module.register_forward_pre_hook(enter, with_kwargs=True))
        hooks.append(module.register_forward_hook(mark, always_call=True))
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    start = now()
    yield meter
    meter.seconds, meter.peak = now() - start, torch.cuda.max_memory_allocated() if on_gpu else 0
    calls = zip(marks[::2], marks[1::2], strict=True)
    meter.in_forward = sum(begin.elapsed_time(end) / 1000 if on_gpu else end - begin for begin, end in calls)
    for hook in hooks:
        hook.remove()


def timed_sweep(
    model: Any, network: Any, examples: pd.DataFrame, case: Case, metric: Any = "rougeL", max_rows: int | None = None
) -> tuple[gk.Results, Meter]:
    """The whole call, with its scoring and a fresh store."""
    options = {"metric": metric, "holdout": 0, "progress": False, "max_rows": max_rows}
    short = {"max_new_tokens": 3}
    warm_up = [{**{name: values[-1:] for name, values in grid.items()}, **short} for grid in case.space]
    gk.sweep(model, examples[:1], warm_up, baseline=short, store=None, **options)
    with tempfile.TemporaryDirectory() as folder, metered(network) as meter:
        results = gk.sweep(model, examples, case.space, baseline=case.baseline, store=Path(folder, "store"), **options)
    return results, meter


def plain_loop(model: Any, prompts: list[str], setting: dict[str, Any], batch: int) -> list[str]:
    """What one would write without grugkit."""
    seq2seq, texts = model.model.config.is_encoder_decoder, []
    for start in range(0, len(prompts), batch):
        side = "right" if seq2seq else "left"
        inputs = model.tokenizer(prompts[start : start + batch], padding=True, padding_side=side, return_tensors="pt")
        output = model.model.generate(**inputs.to(model.model.device), **setting)
        texts += model.tokenizer.batch_decode(
            output[:, 0 if seq2seq else inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
    return texts


def way(setting: dict[str, Any]) -> str:
    return (
        "sampling"
        if setting["do_sample"]
        else f"{setting['num_beams']} beams"
        if setting["num_beams"] > 1
        else "greedy"
    )


def settings_of(results: gk.Results) -> dict[int, dict[str, Any]]:
    return {number: results.setting(number) for number in sorted(results.table["setting"])}
