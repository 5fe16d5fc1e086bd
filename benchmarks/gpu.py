"""grugkit beside one batched `generate` call per setting, on random weights of real shapes. It needs no network.

    python benchmarks/gpu.py            # on a GPU
    python benchmarks/gpu.py --small    # the same steps on tiny models, on any device

It runs the reference grid in bfloat16: Llama 8B and Gemma 4 E2B on 64 prompts of 120 to 360 tokens, and on 16 prompts
Qwen3.5 27B if it fits, and Llama 8B in 4 bits if bitsandbytes is there. Random weights neither prefer a token nor stop,
so their logits are sharpened, and outputs are made to end after 48 tokens on average. The loop is timed for each way of
decoding and each length, and on further settings for 45 s; the rest count as the mean of their like. Both sides leave
out cuDNN's attention. Each model also answers requests through the handler, with and without its speed-ups.
"""

import argparse
import contextlib
import importlib.util
import tempfile
from collections import defaultdict
from typing import Any, NamedTuple

import shapes
import torch
from measuring import BAD_WORDS, REFERENCE, Case, machine, now, plain_loop, settings_of, timed_sweep, way
from torch.nn.attention import sdpa_kernel

import grugkit as gk
from grugkit.backends.local.handlers import LoadedHandler
from grugkit.backends.tokens import AS_SERVED
from grugkit.decoding import hardware
from grugkit.decoding.kernels import ATTENTION

MEAN_LENGTH = 48
ROWS = {"Llama 8B": 64, "Llama 8B in 4 bits": 16, "Gemma 4 E2B": 64, "Qwen3.5 27B": 16}
WORKING_GB = 12  # beside the weights


class Loop(NamedTuple):
    seconds: float
    timed: int  # settings that really ran
    same: int  # of their greedy and beam outputs, those equal to grugkit's
    compared: int


def loop(model: Any, prompts: list[str], results: gk.Results, budget: float) -> Loop:
    """One call for each way and length, and more while the budget lasts. The rest count as the mean of their like."""
    settings, outputs = settings_of(results), results.outputs.groupby("setting")["output"].agg(list)
    alike, seconds, same = defaultdict(list), defaultdict(list), []
    for number, setting in settings.items():
        alike[way(setting), setting["max_new_tokens"]].append(number)
    turns = sorted((turn, kind, number) for kind, numbers in alike.items() for turn, number in enumerate(numbers))
    batches = dict.fromkeys(alike, len(prompts))
    for turn, kind, number in turns:
        if turn and sum(map(sum, seconds.values())) > budget:
            break
        texts = None
        while texts is None:
            start = now()
            with contextlib.suppress(torch.OutOfMemoryError):
                texts = plain_loop(model, prompts, settings[number], batches[kind])
            if texts is None:
                batches[kind] //= 2
                hardware.release_memory()
        seconds[kind].append(now() - start)
        if not settings[number]["do_sample"]:
            same += [ours == theirs for ours, theirs in zip(outputs[number], texts, strict=True)]
    total = sum(len(numbers) * sum(seconds[kind]) / len(seconds[kind]) for kind, numbers in alike.items())
    return Loop(total, sum(map(len, seconds.values())), sum(same), len(same))


def speedups(model: Any, small: bool) -> str:
    """The handler's requests for 10 tokens, with its speed-ups and without."""
    (prefix,) = gk.read_examples(shapes.examples(1, *(80, 81) if small else (400, 401)))["input"]
    inputs = gk.read_examples(shapes.examples(3 if small else 16, 16, 32))["input"].tolist()
    profile = gk.Profile(system=prefix, defaults={"min_new_tokens": 10, "max_new_tokens": 10})
    quick = LoadedHandler(model.model, model.tokenizer, profile)
    plain = LoadedHandler(model.model, model.tokenizer, profile, speedups=False)

    def seconds(handler: Any, requests: list[Any]) -> float:
        handler({"inputs": requests[0]})  # warm-up
        start = now()
        for each in requests:
            handler({"inputs": each})
        return now() - start

    before, after, as_a_list = seconds(plain, inputs), seconds(quick, inputs), seconds(quick, [inputs])
    return f"a cached prefix {before / after:.1f}x, and a list of {len(inputs)} a further {after / as_a_list:.1f}x"


def fallback(model: Any, examples: Any) -> str:
    """A greedy sweep with bad_words_ids, which leaves the tree."""
    results, ours = timed_sweep(model, model.model, examples, Case("", "", "{input}", BAD_WORDS))
    prompts = examples["input"].tolist()
    start = now()
    for setting in settings_of(results).values():
        plain_loop(model, prompts, setting, len(prompts))
    theirs = now() - start
    return f"{ours.seconds:.1f} s with bad_words_ids, against the loop's {theirs:.1f} s: {theirs / ours.seconds:.2f}x"


def load(shape: shapes.Shape, dtype: torch.dtype) -> gk.Model:
    pair = shapes.build(shape, "cuda" if torch.cuda.is_available() else "cpu", dtype)
    if not shape.quantize:
        return gk.load(pair)
    with tempfile.TemporaryDirectory() as folder:  # weights are quantised as they load
        for part in pair:
            part.save_pretrained(folder)
        del pair
        hardware.release_memory()
        return gk.load(folder, dtype=dtype, quantize=shape.quantize)


def compare(name: str, shape: shapes.Shape, args: argparse.Namespace) -> None:
    sizes = (2, 16, 32) if args.small else (args.rows or ROWS[name], 120, 360)
    examples, case = gk.read_examples(shapes.examples(*sizes)), Case(name, "", "{input}", REFERENCE)
    with load(shape, torch.float32 if args.small else torch.bfloat16) as model:
        shapes.end_outputs(model.model, mean=8 if args.small else MEAN_LENGTH)
        prompts = examples["input"].tolist()
        results, ours = timed_sweep(model, model.model, examples, case)
        lengths = results.outputs["new_tokens"].quantile([0.25, 0.5, 0.75]).astype(int).tolist()
        print(f"{name}: {len(results.table)} settings on {len(examples)} prompts; quartiles of new tokens {lengths}")
        print(f"  grugkit   {ours}; out of memory {results.work['retries']} times", flush=True)
        if results.work["reasons"].keys() - {AS_SERVED}:  # the verdict replays a few generations
            raise SystemExit(f"Some settings left the tree: {results.work['reasons']}")
        print(f"  handler   {speedups(model, args.small)}", flush=True)
        if args.alone:
            return
        with sdpa_kernel(ATTENTION):  # as grugkit does; cuDNN's would plan anew for every length
            plain_loop(model, prompts, {"max_new_tokens": 2, "num_beams": 1}, len(prompts))  # warm-up
            theirs = loop(model, prompts, results, args.budget)
            print(f"  fallback  {fallback(model, examples)}", flush=True)
    print(f"  generate  {theirs.seconds:7.1f} s, from timing {theirs.timed} of the settings")
    print(
        f"  {theirs.seconds / ours.seconds:.1f}x; {theirs.same} of {theirs.compared} unsampled outputs are equal",
        flush=True,
    )
    if args.small and not shape.quantize and theirs.same < theirs.compared:
        raise SystemExit("The outputs differ in float32.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=[""], help="the start of each one's name (default: all)")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--rows", type=int, help="the number of prompts")
    parser.add_argument("--budget", type=float, default=45, help="seconds for timing the loop, for each model")
    parser.add_argument("--alone", action="store_true", help="leave out the loop")
    args = parser.parse_args()
    if not (args.small or torch.cuda.is_available()):
        raise SystemExit("There is no CUDA device. --small runs on the CPU.")
    print(machine(), flush=True)
    for name, shape in (shapes.SMALL if args.small else shapes.REAL).items():
        if not name.lower().startswith(tuple(start.lower() for start in args.models)):
            continue
        if not args.small and (free := hardware.free_bytes("cuda:0") / 1e9) < shape.gigabytes + WORKING_GB:
            print(f"{name}: left out, as it needs {shape.gigabytes + WORKING_GB} GB and {free:.0f} GB is free")
            continue
        if shape.quantize and not importlib.util.find_spec("bitsandbytes"):
            print(f"{name}: left out, as it needs bitsandbytes")
            continue
        compare(name, shape, args)
        hardware.release_memory()


if __name__ == "__main__":
    main()
