"""grugkit beside one batched `generate` call per setting, in one run, with the outputs compared.

    python benchmarks/speed.py reference --rows 8 --data FOLDER

FOLDER holds scitldr.jsonl and gsm8k.jsonl. Any file that `read_examples` takes will do in its place. Use an idle
machine. docs/performance.md has the method and the figures.
"""

import argparse
import contextlib
import functools
import itertools
import os
import platform
import tempfile
import time
from collections.abc import Iterator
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


class Case(NamedTuple):
    model: str
    file: str
    template: str
    space: list[dict[str, list[Any]]]

    @property
    def baseline(self) -> dict[str, Any]:
        return {name: values[0] for name, values in self.space[0].items()}


CASES = {
    "reference": Case(SMOL, "scitldr.jsonl", SUMMARIZE, REFERENCE),
    "sampling": Case(SMOL, "gsm8k.jsonl", "{input}", SAMPLING),
    "single": Case(SMOL, "scitldr.jsonl", SUMMARIZE, [{"max_new_tokens": [64]}]),
    "t5": Case(T5, "scitldr.jsonl", SUMMARIZE, REFERENCE),
}
OWN_HANDLER = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

class EndpointHandler:
    def __init__(self, path):
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPE).to(DEVICE)

    def __call__(self, data):
        messages = [{"role": "user", "content": TEMPLATE.format(input=data["inputs"])}]
        inputs = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = self.model.generate(**inputs.to(DEVICE), **{"max_new_tokens": 32, **data.get("parameters", {})})
        new_tokens = output[0, inputs["input_ids"].shape[1] :]
        return [{"generated_text": self.tokenizer.decode(new_tokens, skip_special_tokens=True)}]
"""


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclass
class Meter:
    seconds: float = 0.0
    in_forward: float = 0.0
    positions: int = 0

    def __str__(self) -> str:
        outside = 1 - self.in_forward / self.seconds
        return f"{self.seconds:7.1f} s, {self.positions:9,} token positions, {outside:3.0%} outside the forward call"


@contextlib.contextmanager
def metered(model: Any) -> Iterator[Meter]:
    meter, hooks = Meter(), []

    def enter(_: Any, args: Any, keywords: Any) -> None:
        ids = next(x for x in (keywords.get("decoder_input_ids"), keywords.get("input_ids"), *args) if x is not None)
        meter.positions += ids.numel()
        meter.in_forward -= now()

    def leave(*_: Any) -> None:
        meter.in_forward += now()

    for module in [model, model.get_encoder()] if model.config.is_encoder_decoder else [model]:
        hooks += [module.register_forward_pre_hook(enter, with_kwargs=True), module.register_forward_hook(leave)]
    start = now()
    yield meter
    meter.seconds = now() - start
    for hook in hooks:
        hook.remove()


def timed_sweep(model: Any, network: Any, examples: pd.DataFrame, case: Case) -> tuple[gk.Results, Meter]:
    """The whole call, with its scoring and a fresh store."""
    options = {"metric": "rougeL", "holdout": 0, "progress": False}
    gk.sweep(
        model, examples[:1], {"max_new_tokens": [2]}, baseline={"max_new_tokens": 2}, store=None, **options
    )  # warm-up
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


def best_batch(model: Any, prompts: list[str], setting: dict[str, Any]) -> int:
    """Halve the batch for as long as that is faster."""
    seconds, batch = {}, len(prompts)
    while batch and min(seconds, key=seconds.get, default=None) == min(seconds, default=None):
        start = now()
        plain_loop(model, prompts, setting, batch)
        seconds[batch], batch = now() - start, batch // 2
    print(f"  {way(setting)}: " + ", ".join(f"batch {size} takes {taken:.1f} s" for size, taken in seconds.items()))
    return min(seconds, key=seconds.get)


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


def against_the_loop(model: Any, examples: pd.DataFrame, case: Case, batch: int | None = None) -> None:
    results, ours = timed_sweep(model, model.model, examples, case)
    settings, prompts = settings_of(results), [model.prompt(text) for text in examples["input"]]
    batches = {
        name: batch or best_batch(model, prompts, s) for name, s in {way(s): s for s in settings.values()}.items()
    }
    with metered(model.model) as theirs:
        texts = {number: plain_loop(model, prompts, s, batches[way(s)]) for number, s in settings.items()}
    outputs = results.outputs.groupby("setting")["output"].agg(list)
    same = [
        a == b for n, s in settings.items() if not s["do_sample"] for a, b in zip(outputs[n], texts[n], strict=True)
    ]
    print(f"  grugkit   {ours}\n  generate  {theirs}")
    references, start = results.outputs["id"].map(examples.set_index("id")["references"]), now()
    gk.score(results.outputs["output"], references, "rougeL")
    print(f"  scoring every output takes {(now() - start) / ours.seconds:.1%} of grugkit's time")
    print(f"  {theirs.seconds / ours.seconds:.2f}x; {sum(same)} of {len(same)} greedy and beam outputs are identical")
    if not all(same) and model.identity.dtype == "float32":
        raise SystemExit("The outputs differ.")


def against_continuous_batching(model: Any, examples: pd.DataFrame, case: Case) -> None:
    """It has no beams and no repetition penalty, so both sides run only the settings without them."""
    space = [
        {
            name: values
            for name, values in grid.items()
            if name not in ("num_beams", "early_stopping", "repetition_penalty")
        }
        for grid in case.space
    ]
    results, ours = timed_sweep(model, model.model, examples, case._replace(space=space))
    prompts = [model.tokenizer(model.prompt(text))["input_ids"] for text in examples["input"]]
    ids = {"eos_token_id": model.tokenizer.eos_token_id, "pad_token_id": model.tokenizer.pad_token_id}
    room = (
        transformers.ContinuousBatchingConfig(num_blocks=4 * len(prompts), max_batch_tokens=512)
        if model.identity.device == "cpu"
        else None
    )
    start = now()
    for setting in settings_of(results).values():
        config = transformers.GenerationConfig(**setting, **ids)
        done = model.model.generate_batch(prompts, config, continuous_batching_config=room, progress_bar=False)
        if len(done) < len(prompts) or any(output.error for output in done.values()):
            raise SystemExit(f"Continuous batching did not finish: {[output.error for output in done.values()]}")
    seconds = now() - start
    print(
        f"  {len(results.table)} settings: grugkit {ours.seconds:.1f} s, continuous batching {seconds:.1f} s, "
        f"{seconds / ours.seconds:.2f}x"
    )


def own_handler_against_profile(model: Any, examples: pd.DataFrame, case: Case) -> None:
    with tempfile.TemporaryDirectory() as folder:
        names = {
            "MODEL": case.model,
            "TEMPLATE": case.template,
            "DTYPE": model.identity.dtype,
            "DEVICE": model.identity.device,
        }
        Path(folder, "handler.py").write_text(
            "".join(f"{name} = {value!r}\n" for name, value in names.items()) + OWN_HANDLER
        )
        own = gk.load_handler(folder)
        rounds = [
            (timed_sweep(model, model.model, examples, case), timed_sweep(own, own.handler.model, examples, case))
            for _ in range(2)
        ]
    (profiled, ours), (foreign, theirs) = (
        min(side, key=lambda run: run[1].seconds) for side in zip(*rounds, strict=True)
    )
    same = profiled.outputs["output"] == foreign.outputs["output"]
    print(f"  profile      {ours}\n  own handler  {theirs}")
    print(f"  {theirs.seconds / ours.seconds:.2f} times the time; {same.sum()} of {len(same)} outputs are identical")


RIVALS = {"loop": against_the_loop, "continuous": against_continuous_batching, "handler": own_handler_against_profile}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--against", nargs="+", choices=RIVALS, default=["loop"])
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--data", default="../shared/data", help="a folder, a file or a bundled set's name")
    parser.add_argument("--batch", type=int, help="the loop's batch size (default: the fastest in a trial)")
    parser.add_argument("--device")
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    rivals = {**RIVALS, "loop": functools.partial(against_the_loop, batch=args.batch)}
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(
        f"{platform.machine()}, {os.cpu_count()} cores, {card}; torch {torch.__version__}, transformers "
        f"{transformers.__version__}"
    )
    for name, rival in itertools.product(args.cases, args.against):
        case = CASES[name]
        examples = gk.read_examples(Path(args.data, case.file) if Path(args.data).is_dir() else args.data)[: args.rows]
        print(f"{name} against {rival}, {len(examples)} rows:", flush=True)
        with gk.load(case.model, gk.Profile(template=case.template), device=args.device, dtype=args.dtype) as model:
            rivals[rival](model, examples, case)


if __name__ == "__main__":
    main()
