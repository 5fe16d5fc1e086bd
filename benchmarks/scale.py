"""How time and memory grow with the number of examples.

python benchmarks/scale.py sweep --data FOLDER   # 20 and 200 examples, each in a fresh process
python benchmarks/scale.py tables                # 10,000 and 100,000 rows, with no model
"""

import argparse
import functools
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from measuring import CASES, add_data_option, examples_for, profile_for, timed_sweep

import grugkit as gk
from grugkit.evidence.run import Run
from grugkit.evidence.scores import MetricSpec
from grugkit.examples.splits import split
from grugkit.profiles.resolver import Resolver


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def one_sweep(name: str, data: str, rows: int, max_rows: int | None) -> str:
    case = CASES[name]
    examples = examples_for(case, data, rows)
    model = gk.load(case.model, profile_for(case, data, rows))
    _, meter = timed_sweep(model, model.model, examples, case, max_rows=max_rows)
    on_gpu = model.identity.device == "cuda"
    peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return f"{len(examples)} examples: {meter}, peak {'GPU' if on_gpu else 'process'} memory {peak / 1e9:.2f} GB"


def tabulate(examples: pd.DataFrame, scores: pd.Series) -> None:
    """The split, table, outputs and verdict of a run with these scores under two settings."""
    resolver, sides = Resolver(gk.Profile(), {}, False), split(examples, 0.3, None)
    settings = [resolver.setting({}), resolver.setting({"num_beams": 2})]
    run = Run({}, resolver, [MetricSpec("rougeL")], sides, settings, {"holdout": 0.3, "group": None}, {})
    same = {"seed": None, "finish_reason": "eos", "new_tokens": 9, "prompt_tokens": 40, "decoded_tokens": 9, "cost": 49}
    run.add(
        [
            {
                "id": example.id,
                "split": example.split,
                "setting": n,
                "output": str(n),
                "rougeL": score / (2 - n),
                **same,
            }
            for example, score in zip(sides, scores, strict=True)
            for n in (0, 1)
        ]
    )
    results = gk.Results(run)
    assert len(results.outputs) == len(results.table) * len(sides) and results.verdict.outcome == "better"


def tables(rows: int, folder: Path) -> dict[str, float]:
    seed = gk.read_examples("summaries").sample(rows, replace=True, random_state=0, ignore_index=True)
    frame = pd.DataFrame({"input": seed["input"] + seed.index.astype(str), "reference": seed["references"].str[0]})
    frame.to_csv(folder / "rows.csv", index=False)
    frame.to_json(folder / "rows.jsonl", orient="records", lines=True)
    frame.to_excel(folder / "rows.xlsx", index=False)
    frame.to_parquet(folder / "rows.parquet")
    seconds = {}
    for kind in ("csv", "jsonl", "xlsx", "parquet"):
        examples, seconds[f"read {kind}"] = timed(functools.partial(gk.read_examples, folder / f"rows.{kind}"))
    predictions = examples["input"].str.partition(".")[0]
    scores, seconds["score rougeL"] = timed(lambda: gk.score(predictions, examples["references"], "rougeL"))
    _, seconds["tabulate"] = timed(lambda: tabulate(examples, scores["rougeL"]))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("sweep", "tables"))
    add_data_option(parser)
    parser.add_argument("--rows", type=int, nargs="+", help="the sizes")
    parser.add_argument("--case", choices=CASES, default="t5")
    parser.add_argument("--max-rows", type=int)
    args = parser.parse_args()
    if args.what == "sweep":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            for rows in args.rows or (20, 200):
                print(pool.submit(one_sweep, args.case, args.data, rows, args.max_rows).result())
        return
    with tempfile.TemporaryDirectory() as folder:
        tables(100, Path(folder))  # warm-up
        seconds = pd.DataFrame({rows: tables(rows, Path(folder)) for rows in args.rows or (10_000, 100_000)})
    print(seconds.assign(ratio=seconds.iloc[:, -1] / seconds.iloc[:, 0]).round(2))


if __name__ == "__main__":
    main()
