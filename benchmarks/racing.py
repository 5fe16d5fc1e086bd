"""How much racing saves, and what it costs in quality, replayed over many orderings of one full sweep.

python benchmarks/racing.py --data FOLDER
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import CASES, add_data_option, examples_for, now

import grugkit as gk
from grugkit.tuning.racing import race


def replay(scores: pd.DataFrame, order: list[str]) -> tuple[float, float]:
    """The share of generations that a race uses, and how far its pick scores below the full sweep's."""
    used = []

    def measure(units: list[str], alive: list[int]) -> pd.DataFrame:
        used.append(len(units) * len(alive))
        return scores.loc[units, alive]

    means = scores.mean()
    finishers = race(order, list(scores.columns), 0, measure)
    return sum(used) / scores.size, means.max() - means[finishers].max()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--store", help="keep the full sweep here; with a used store, the times mean nothing")
    args = parser.parse_args()
    case, examples = CASES["t5"], examples_for(CASES["t5"], args.data, args.rows)
    model, runs, seconds = gk.load(case.model, gk.Profile(template=case.template)), {}, {}
    options = {"metric": "rougeL", "baseline": case.baseline, "holdout": 0, "progress": False}
    with tempfile.TemporaryDirectory() as folder:
        for name, store in (("full", args.store or Path(folder, "full")), ("raced", Path(folder, "raced"))):
            start = now()
            runs[name] = gk.sweep(model, examples, case.space, race=name == "raced", store=store, **options)
            seconds[name] = now() - start
            best = runs[name].table["rougeL"][0]
            print(
                f"{name}: {seconds[name]:.0f} s, {len(runs[name].outputs):,} generations, best {100 * best:.2f} ROUGE-L"
            )
    print(f"racing took {seconds['raced'] / seconds['full']:.0%} of the time")
    scores, rng = runs["full"].outputs.pivot(index="id", columns="setting", values="rougeL"), np.random.default_rng(0)
    shares, losses = np.array([replay(scores, list(rng.permutation(scores.index))) for _ in range(100)]).T
    print(
        f"100 orderings of {scores.shape[1]} settings: {shares.mean():.1%} of the generations (at most "
        f"{shares.max():.1%})"
    )
    print(f"the pick is {100 * losses.mean():.3f} ROUGE-L points behind on average (at most {100 * losses.max():.2f})")


if __name__ == "__main__":
    main()
