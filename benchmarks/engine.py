"""The engine's own costs, on tiny models whose forward call is nearly free. Only `masks` needs the network.

    python benchmarks/engine.py                    # this checkout
    python benchmarks/engine.py --before FOLDER    # and beside it another checkout, in the same run

docs/performance.md has the method and the figures.
"""

import argparse
import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
import shapes
import torch
import transformers
from measuring import RATINGS, Case, Meter, machine, metered, now, timed_sweep

import grugkit as gk
from grugkit.decoding import batch, engine, kv_cache
from grugkit.decoding.constraints import Constraints
from grugkit.decoding.scheduler import Memory

TINY = shapes.Shape("llama", shapes.sizes(2048, 64, 128, 2, 4, 2), 0)
LENGTH = {"max_new_tokens": [64]}
MIXED = [
    {**LENGTH, "num_beams": [1, 2, 4], "repetition_penalty": [1.0, 1.1, 1.2], "no_repeat_ngram_size": [0, 3]},
    {**LENGTH, "temperature": [0.3, 0.7, 1.0], "top_p": [0.9, 1.0], "repetition_penalty": [1.0, 1.1, 1.2]},
]
# The 27B hybrid on an 80 GB GPU, in bytes.
FREE, TOKEN, STATE, VOCABULARY = 30e9, 66_000, 155_000_000, 248_320


def sampled(count: int) -> list[dict[str, Any]]:
    return [
        {
            **LENGTH,
            "temperature": [0.5 + step / count for step in range(count // 10)],
            "top_p": [1 - n / 50 for n in range(10)],
        }
    ]


def timings() -> dict[str, float]:
    model = gk.load(shapes.build(TINY, "cpu", torch.float32))

    def best(examples: list[dict[str, str]], space: list[dict[str, Any]]) -> Meter:
        case, table = Case("", "", "{input}", space), gk.read_examples(examples)
        return min((timed_sweep(model, model.model, table, case, length)[1] for _ in range(3)), key=lambda m: m.seconds)

    short, long = shapes.examples(8, 20, 60), shapes.examples(1, 5000, 5000)
    return {
        "host time, 36 mixed settings on 8 prompts (s)": best(short, MIXED).host,
        "100 sampled settings (s)": best(short[:2], sampled(100)).seconds,
        "1,000 sampled settings (s)": best(short[:2], sampled(1000)).seconds,
        "a 5,000-token prompt alone (s)": best(long, MIXED).seconds,
        "the same beside seven short ones (s)": best(long + short[:7], MIXED).seconds,
    }


def length(text: str, example: Any) -> int:
    return len(text)


def with_the_27b_figures(stack: contextlib.ExitStack, peak: dict[str, float]) -> None:
    """Make the scheduler see the large model's memory, and note in `peak` what the batch would then hold."""
    row = STATE + 6 * STATE // 48 + 10 * VOCABULARY  # as the probe counts, for 48 recurrent layers
    decode = kv_cache.KVCache.decode

    def plan_memory(probed: Any, new_runner: Any, prompts: Any, prefill: int) -> Any:
        return {torch.device("cpu"): Memory(0.8 * FREE, TOKEN, row)}, prefill

    def watched(runner: Any, *arguments: Any) -> Any:
        logits = decode(runner, *arguments)
        slots = max(runner.slots.high_water, runner.limits.slots)
        held = slots * TOKEN + max(runner.slots.rows, runner.limits.rows) * row
        peak["27B: most memory held (GB)"] = max(peak.get("27B: most memory held (GB)", 0), held / 1e9)
        return logits

    stack.enter_context(mock.patch.object(engine, "plan_memory", plan_memory))
    stack.enter_context(mock.patch.object(kv_cache.KVCache, "decode", watched))


def calls(count: int) -> dict[str, float]:
    """The default grid, for a tiny hybrid whose outputs have 100 to 1,024 tokens."""
    shape = shapes.Shape("qwen3_5_text", shapes.sizes(2048, 16, 16, 2, 1, 1, **shapes.hybrid(4, 4, 1, 1)), 0)
    shape.config["layer_types"] = shape.config["layer_types"][2:]
    model = gk.load(shapes.build(shape, "cpu", torch.float32), gk.Profile(defaults=gk.PROFILES["grug"].defaults))
    shapes.end_outputs(model.model, between=(300, 1224))
    found: dict[str, float] = {}
    with contextlib.ExitStack() as stack, metered(model.model) as meter:
        with_the_27b_figures(stack, found)
        results = gk.sweep(model, shapes.examples(count, 200, 200), metric=length, store=None, progress=False)
    lengths = results.outputs["new_tokens"]
    return {
        "27B: forward calls": meter.calls,
        **found,
        "27B: shortest output": lengths.min(),
        "27B: mean output": lengths.mean(),
    }


def sharing() -> dict[str, float]:
    """A hybrid under a long system prompt, and a T5 whose outputs end at random, after 24 tokens on average."""
    options = {"metric": length, "holdout": 0, "store": None, "progress": False}
    system = shapes.examples(1, 600, 600)[0]["input"]
    profile = gk.Profile(template=system + " {input}", defaults={"max_new_tokens": 8})
    hybrid = gk.load(shapes.build(shapes.SMALL["Qwen3.5"], "cpu", torch.float32), profile)
    with metered(hybrid.model) as of_hybrid:
        gk.sweep(hybrid, shapes.examples(20, 4, 12), [], **options)

    def end(_: Any, arguments: Any, keywords: Any, output: Any) -> None:
        output.logits[..., shapes.EOS] = torch.where(keywords["decoder_input_ids"] % 24 == 23, 1e3, -1e3)

    config = transformers.T5Config(vocab_size=2048, d_model=32, d_ff=64, num_layers=2, decoder_start_token_id=0)
    pair = transformers.T5ForConditionalGeneration(config).eval(), shapes.tokenizer(2048)
    pair[0].register_forward_hook(end, with_kwargs=True)
    t5 = gk.load(pair, gk.Profile(defaults={"temperature": 5.0, "top_k": 0, "max_new_tokens": 160}))
    with metered(t5.model) as of_t5:
        lengths = gk.sweep(t5, shapes.examples(128, 10, 40), [], max_rows=16, **options).outputs["new_tokens"]
    return {
        "hybrid: token positions": of_hybrid.positions,
        "T5: forward calls": of_t5.calls,
        "T5: mean output": lengths.mean(),
        "T5: longest output": lengths.max(),
    }


def masks() -> dict[str, float]:
    """512 sampled rows under a schema, with Llama 3's vocabulary of 128,256 tokens, as SmolLM3 has it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM3-3B")
    shape = shapes.Shape("llama", shapes.sizes(len(tokenizer), 16, 16, 1, 1, 1), 0)
    shape.config["eos_token_id"] = tokenizer.eos_token_id
    model = gk.load((shapes.build(shape, "cpu", torch.float32)[0], tokenizer), gk.Profile(chat=False))
    examples = [{"input": f"Rating {number}"} for number in range(512)]
    seconds: dict[str, list[float]] = {}

    def timed(name: str, work: Any) -> Any:
        def call(*arguments: Any) -> Any:
            start = now()
            result = work(*arguments)
            seconds.setdefault(name, []).append(now() - start)
            return result

        return call

    def host_time(setting: dict[str, Any]) -> list[float]:
        """In each step after the first: following the tokens, making the masks, and laying out the sampler's arrays."""
        seconds.clear()
        options = {"metric": length, "holdout": 0, "store": None, "progress": False}
        gk.sweep(model, examples, [], baseline={"temperature": 1.0, "max_new_tokens": 24, **setting}, **options)
        return [1000 * statistics.fmean(each[1:]) for each in seconds.values()]

    with (
        mock.patch.object(Constraints, "advance", timed("advance", Constraints.advance)),
        mock.patch.object(Constraints, "restrictions", timed("masks", Constraints.restrictions)),
        mock.patch.object(batch, "Sampler", timed("sampler", batch.Sampler)),
        mock.patch.dict(engine.EFFICIENT_ROWS, cpu=1024),
    ):
        free = host_time({})
        constrained = host_time({"json_schema": RATINGS[0]["json_schema"][0]})
    added = {f"{name} (ms a step)": own - usual for name, own, usual in zip(seconds, constrained, free, strict=True)}
    return added | {"all that a schema adds (ms a step)": sum(added.values())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="?", choices=("times", "calls", "sharing", "masks"), default="times")
    parser.add_argument("--before", help="a checkout of grugkit to compare with")
    parser.add_argument("--rows", type=int, default=70, help="examples for `calls`")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        measure = {"times": timings, "calls": lambda: calls(args.rows), "sharing": sharing, "masks": masks}[args.what]
        with contextlib.redirect_stderr(io.StringIO()):
            print(json.dumps(measure(), default=float))
        return
    columns = {}
    for name, folder in {"now": Path(__file__).parents[1], **({"before": args.before} if args.before else {})}.items():
        command = [sys.executable, __file__, args.what, "--rows", str(args.rows), "--here"]
        output = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(folder)})
        columns[name] = json.loads(output)
    table = pd.DataFrame(columns)
    print(
        machine(), table.assign(**({"ratio": table["before"] / table["now"]} if args.before else {})).round(2), sep="\n"
    )


if __name__ == "__main__":
    main()
