"""What `tune` gains over a hand-written prompt and over no model, on eight public sets; and what its parts cost.

    python benchmarks/tuning.py gains --data FOLDER      # two hours on one core; it resumes from its store
    python benchmarks/tuning.py exports                  # each winner's export, where grugkit cannot be imported
    python benchmarks/tuning.py latency --data FOLDER    # a calibrated request, beside one under choices
    python benchmarks/tuning.py budgets --data FOLDER
    python benchmarks/tuning.py pool

Run `gains` with one set at a time for its peak memory. docs/tuning.md has the figures.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from hand_written import CASES
from measuring import SMOL, machine
from scipy import stats

import grugkit as gk
from grugkit.examples.sameness import Example
from grugkit.tuning.pools import tuning_pool

SERVE = """
import json, runpy, sys
sys.modules["grugkit"] = None
handler = runpy.run_path(sys.argv[1] + "/handler.py")["EndpointHandler"](sys.argv[1])
print(json.dumps([handler(request)[0]["generated_text"] for request in json.load(sys.stdin)]))
"""


def examples_of(name: str, args: argparse.Namespace) -> pd.DataFrame:
    rows = pd.read_json(args.data / f"{name}.jsonl", lines=True, dtype=False)
    return rows[: args.limit]


def gains(args: argparse.Namespace) -> None:
    for name in args.sets:
        case = CASES[name]
        with gk.load(case.model, gk.Profile(template=case.bare)) as model:
            start = time.perf_counter()
            tuned = gk.tune(model, examples_of(name, args), store=args.store, name=name, progress=False)
            seconds = time.perf_counter() - start
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
            print(f"{name}: {seconds:.0f} s, {peak:.2f} GB\n{tuned}", flush=True)
            winner = held_out_rows(tuned, tuned.table["setting"][0])
            tuned.confirm({"template": case.template, **case.parameters})
        report(tuned.verdict, winner, held_out_rows(tuned, tuned.outputs["setting"].max()))  # the one added last


def held_out_rows(results: gk.Results, number: int) -> pd.DataFrame:
    return results.outputs.query(f"setting == {number} and split == 'holdout'").set_index("id")


def report(verdict: "gk.Verdict", winner: pd.DataFrame, hand: pd.DataFrame) -> None:
    metric = verdict.metric
    differences = winner[metric] - hand[metric]
    low, high = stats.ttest_1samp(differences, 0).confidence_interval()
    print(f"On {len(differences)} held-out rows, by {metric}:")
    for title, rows in (("hand-written", hand), ("tune", winner)):
        print(f"  {title}: {rows[metric].mean():.3f}, with {rows['prompt_tokens'].mean():.0f} prompt tokens")
    print(f"  no model: {verdict.floor:.3f}, {verdict.floor_name}")
    print(f"  tune less hand-written: {differences.mean():+.3f} ({low:+.3f} to {high:+.3f})")
    if "confidence" in winner and not winner["confidence"].hasnans:
        halves = winner.groupby(winner["confidence"] >= winner["confidence"].median())
        for title, (_, rows) in zip(("less sure", "surer"), halves, strict=False):
            print(f"  the {title} half: confidence {rows['confidence'].mean():.3f}, right {rows[metric].mean():.3f}")
    print(flush=True)


def latency(args: argparse.Namespace) -> None:
    """Requests take turns between the two."""
    case = CASES["banking_intents"]
    for name in (case.model, SMOL):
        with gk.load(name, gk.Profile(template=case.template, defaults=case.parameters)) as model:
            examples = examples_of("banking_intents", args)[:16]
            options = {"metric": "exact_match", "holdout": 0, "store": None, "progress": False}
            results = gk.sweep(model, examples, {"calibrate": [True]}, **options)
            print(f"{name}\n{results.latency(1, requests=16)}", flush=True)


def exports(args: argparse.Namespace) -> None:
    for name in args.sets:
        tuned = gk.Results.open(args.store, name)
        number = tuned.table["setting"][0]
        rows = held_out_rows(tuned, number).reset_index().merge(tuned.examples, on="id")
        rows = rows.astype({"seed": object}).fillna({"seed": -1})[: args.rows]
        fields = gk.Profile(template=CASES[name].bare).fields
        requests = [
            {"inputs": row[fields].to_dict(), "parameters": {"seed": row["seed"]}} for _, row in rows.iterrows()
        ]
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


PARTS = {"gains": gains, "exports": exports, "latency": latency, "budgets": budgets, "pool": pool}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--data", type=Path, help="the folder of the sets")
    parser.add_argument("--sets", nargs="+", default=list(CASES))
    parser.add_argument("--minutes", nargs="+", type=float, default=[2, 10])
    parser.add_argument("--limit", type=int, help="take only the first rows of a set")
    parser.add_argument("--rows", type=int, help="the most held-out examples for an export")
    parser.add_argument("--store", default=".grugkit/tuning.sqlite")
    args = parser.parse_args()
    print(machine())
    PARTS[args.part](args)


if __name__ == "__main__":
    main()
