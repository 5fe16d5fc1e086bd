"""What `tune` gains on six public sets, beside the default sweep and no model at all; and what a large pool costs.

    python benchmarks/tuning.py gains --data FOLDER      # about an hour on one core; it resumes from its store
    python benchmarks/tuning.py sweeps                   # after that, the default sweep on the same examples
    python benchmarks/tuning.py exports                  # each winner's export, where grugkit cannot be imported
    python benchmarks/tuning.py budgets --data FOLDER
    python benchmarks/tuning.py pool

docs/tuning.md has the figures.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from measuring import SMOL, machine

import grugkit as gk
from grugkit.examples.sameness import Example
from grugkit.tuning.pools import tuning_pool

SETS = ["banking_intents", "snips_ratings", "e2e_restaurants", "svamp", "xquad_en", "scitldr"]
SERVE = """
import json, runpy, sys
sys.modules["grugkit"] = None
handler = runpy.run_path(sys.argv[1] + "/handler.py")["EndpointHandler"](sys.argv[1])
print(json.dumps([handler(request)[0]["generated_text"] for request in json.load(sys.stdin)]))
"""


def gains(args: argparse.Namespace) -> None:
    with gk.load(SMOL) as model:
        for name in args.sets:
            start = time.perf_counter()
            tuned = gk.tune(model, args.data / f"{name}.jsonl", store=args.store, name=name, progress=False)
            print(f"{name}, {time.perf_counter() - start:.0f} s\n{tuned}\n", flush=True)


def sweeps(args: argparse.Namespace) -> None:
    """The default sweep, under `tune`'s metric and baseline, on 16 of its tuning examples and its held-out ones."""
    with gk.load(SMOL) as model:
        for name in args.sets:
            tuned = gk.Results.open(args.store, name)
            sides = dict(iter(tuned.examples.groupby("split")))
            examples = pd.concat([sides["tuning"][:16], sides["holdout"][: args.rows]]).drop(columns="split")
            length = {"max_new_tokens": tuned.baseline["max_new_tokens"]}
            options = {"metric": tuned.verdict.metric, "baseline": length, "store": args.store, "progress": False}
            print(f"{name}, the default sweep. {gk.sweep(model, examples, **options).verdict}\n", flush=True)


def exports(args: argparse.Namespace) -> None:
    for name in args.sets:
        tuned = gk.Results.open(args.store, name)
        number = tuned.table["setting"][0]
        rows = tuned.outputs.query(f"setting == {number} and split == 'holdout'").merge(tuned.examples, on="id")
        rows = rows.astype({"seed": object}).fillna({"seed": -1})[: args.rows]
        requests = [{"inputs": row.input, "parameters": {"seed": row.seed}} for row in rows.itertuples()]
        with tempfile.TemporaryDirectory() as folder:
            tuned.export(folder, setting=tuned.best, with_examples=True)
            command = [sys.executable, "-c", SERVE, folder]
            served = subprocess.run(command, input=json.dumps(requests), stdout=subprocess.PIPE, text=True, check=True)
        equal = sum(rows["output"] == json.loads(served.stdout))
        print(f"{name}: {equal} of {len(rows)} held-out replies are the sweep's", flush=True)


def budgets(args: argparse.Namespace) -> None:
    for minutes in args.minutes:
        start = time.perf_counter()
        tuned = gk.tune(SMOL, args.data / f"{args.sets[0]}.jsonl", minutes=minutes, store=None, progress=False)
        print(f"{minutes:g} minutes took {(time.perf_counter() - start) / 60:.2f}\n{tuned}\n", flush=True)


def pool(_: argparse.Namespace) -> None:
    """Inputs of 10 to 200 words, drawn by Zipf's law. A look-up is what a request, or an example of a sweep, adds."""
    rng = random.Random(0)
    words = [f"{rng.getrandbits(24):x}" for _ in range(30_000)]
    weights = [0.0]
    for rank in range(1, len(words) + 1):
        weights.append(weights[-1] + 1 / rank)
    texts = [" ".join(rng.choices(words, cum_weights=weights[1:], k=rng.randint(10, 200))) for _ in range(20_200)]
    for size in (2_000, 20_000):
        rows = [{"id": number, "input": text, "references": ["a"]} for number, text in enumerate(texts[:size])]
        start = time.perf_counter()
        made = tuning_pool([Example(row, str(row["id"]), str(row["id"]), "tuning") for row in rows], ["input"], None)
        made.nearest(["a"], ["input"], 8)
        indexed = time.perf_counter()
        for text in texts[-200:]:
            made.nearest([text], ["input"], 8)
        look_up = (time.perf_counter() - indexed) / 200
        print(f"{size:,} rows: {indexed - start:.1f} s to index, {1000 * look_up:.1f} ms a look-up")


PARTS = {"gains": gains, "sweeps": sweeps, "exports": exports, "budgets": budgets, "pool": pool}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--data", type=Path, help="the folder of the sets")
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--minutes", nargs="+", type=float, default=[2, 10])
    parser.add_argument("--rows", type=int, help="the most held-out examples for a sweep or an export")
    parser.add_argument("--store", default=".grugkit/tuning.sqlite")
    args = parser.parse_args()
    print(machine())
    PARTS[args.part](args)


if __name__ == "__main__":
    main()
