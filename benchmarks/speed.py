"""grugkit beside one batched `generate` call per setting, in one run, with the outputs compared.

    python benchmarks/speed.py reference --rows 16 --data FOLDER

FOLDER holds scitldr.jsonl, gsm8k.jsonl, xquad_en.jsonl and snips_ratings.jsonl. Any file that `read_examples`
takes will do in its place. Use an idle machine. docs/performance.md has the method and the figures.
"""

import argparse
import functools
import itertools
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd
import peers
import transformers
from measuring import (
    CASES,
    Case,
    add_data_option,
    examples_for,
    machine,
    metered,
    now,
    plain_loop,
    profile_for,
    settings_of,
    timed_sweep,
    way,
    without,
    write_own_handler,
)

import grugkit as gk


def best_batch(model: Any, prompts: list[str], setting: dict[str, Any]) -> int:
    """Halve the batch for as long as that is faster."""
    seconds, batch = {}, len(prompts)
    while batch and min(seconds, key=seconds.get, default=None) == min(seconds, default=None):
        start = now()
        plain_loop(model, prompts, setting, batch)
        seconds[batch], batch = now() - start, batch // 2
    print(f"  {way(setting)}: " + ", ".join(f"batch {size} takes {taken:.1f} s" for size, taken in seconds.items()))
    return min(seconds, key=seconds.get)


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
    print(f"  sharing leaves {theirs.positions / ours.positions:.2f} times fewer token positions")
    print(f"  {theirs.seconds / ours.seconds:.2f}x; {sum(same)} of {len(same)} greedy and beam outputs are identical")
    if not all(same) and model.identity.dtype == "float32":
        raise SystemExit("The outputs differ.")


def against_continuous_batching(model: Any, examples: pd.DataFrame, case: Case) -> None:
    """It has no beams and no repetition penalty, so both sides run only the settings without them."""
    results, ours = timed_sweep(
        model, model.model, examples, without(case, "num_beams", "early_stopping", "repetition_penalty")
    )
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
        write_own_handler(Path(folder), model)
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


def against_return_sequences(model: Any, examples: pd.DataFrame, case: Case) -> None:
    """All the settings of a sweep over candidates, against only the sampling of the largest."""
    results, ours = timed_sweep(model, model.model, examples, case)
    count = max(case.space[0]["candidates"])
    sampling = without(case, "candidates", "select").baseline | {"do_sample": True, "num_return_sequences": count}
    with metered(model.model) as theirs:
        plain_loop(model, [model.prompt(text) for text in examples["input"]], sampling, batch=1)
    print(f"  grugkit   {ours}\n  generate  {theirs}")
    print(f"  {theirs.seconds / ours.seconds:.2f}x; {results.work['tree'] / len(examples):g} generations an example")


def against_no_schema(model: Any, examples: pd.DataFrame, case: Case) -> None:
    """The best of three rounds, with outputs of one length on both sides: in a sweep, and for single requests."""
    length = case.baseline["max_new_tokens"]
    free = case._replace(space=[{"max_new_tokens": [length], "min_new_tokens": [length]}])

    def in_a_sweep(each: Case) -> float:
        results, meter = timed_sweep(model, model.model, examples, each, metric="json_fields")
        return meter.seconds / results.outputs["new_tokens"].sum()

    def in_a_request(each: Case) -> float:
        start = now()
        model.generate(examples["input"].iloc[0], **each.baseline)
        return (now() - start) / length

    for name, seconds_a_token in {"sweep": in_a_sweep, "request": in_a_request}.items():
        rounds = [(seconds_a_token(case), seconds_a_token(free)) for _ in range(3)]
        bound, unbound = map(min, zip(*rounds, strict=True))
        print(f"  {name}: {bound * 1000:.2f} ms a token against {unbound * 1000:.2f} ms, {bound / unbound:.2f} times")


RIVALS = {
    "return-sequences": against_return_sequences,
    "no-schema": against_no_schema,
    "loop": against_the_loop,
    "continuous": against_continuous_batching,
    "handler": own_handler_against_profile,
    "llama-server": peers.against_llama_server,
    "ctranslate2": peers.against_ctranslate2,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--against", nargs="+", choices=RIVALS, default=["loop"])
    parser.add_argument("--rows", type=int, default=8)
    add_data_option(parser)
    parser.add_argument("--batch", type=int, help="the loop's batch size (default: the fastest in a trial)")
    parser.add_argument("--device")
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()
    rivals = {**RIVALS, "loop": functools.partial(against_the_loop, batch=args.batch)}
    print(machine())
    for name, rival in itertools.product(args.cases, args.against):
        case = CASES[name]
        examples = examples_for(case, args.data, args.rows)
        print(f"{name} against {rival}, {len(examples)} rows:", flush=True)
        profile = profile_for(case, args.data, args.rows)
        with gk.load(case.model, profile, device=args.device, dtype=args.dtype) as model:
            rivals[rival](model, examples, case)


if __name__ == "__main__":
    main()
