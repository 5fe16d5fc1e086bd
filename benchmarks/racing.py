"""How much racing saves, and what it settings in quality: once for real, and replayed over many orderings.

python benchmarks/racing.py prompts reference --data FOLDER
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import CASES, SUMMARIZE, add_data_option, examples_for, now

import grugkit as gk
from grugkit.tuning.racing import race

PROMPTS = ["Summarize: {input}", SUMMARIZE, "{input}\n\nTL;DR:", "{input}\n\nWhat does this paper propose?"]
SHARED = {"template": PROMPTS, "max_new_tokens": [48]}
GRIDS = [{"num_beams": [1, 2, 4], "repetition_penalty": [1.0, 1.2]}, {"temperature": [0.3, 0.7, 1.0]}]
RACES = {"prompts": CASES["t5"]._replace(space=[SHARED | grid for grid in GRIDS]), "reference": CASES["t5"]}


def replay(scores: pd.DataFrame, settings: dict[int, dict], order: list[str]) -> tuple[float, float]:
    """The share of generations that a race uses, and how far its pick scores below the full sweep's."""
    used = []

    def measure(groups: list[str], alive: list[int]) -> pd.DataFrame:
        used.append(len(groups) * len(alive))
        return scores.loc[groups, alive]

    means = scores.mean()
    finishers = race(order, settings, 0, measure)
    return sum(used) / scores.size, means.max() - means[finishers].max()


def side_by_side(name: str, data: str, rows: int) -> None:
    case, runs, seconds = RACES[name], {}, {}
    model, examples = gk.load(case.model, gk.Profile(template=case.template)), examples_for(case, data, rows)
    options = {"metric": "rougeL", "baseline": case.baseline, "holdout": 0, "progress": False}
    gk.sweep(model, examples[:2], case.space, store=None, **options)
    for way in ("full", "raced"):
        with tempfile.TemporaryDirectory() as folder:
            start = now()
            runs[way] = gk.sweep(model, examples, case.space, race=way == "raced", store=Path(folder, "s"), **options)
            seconds[way] = now() - start
        made, best = len(runs[way].outputs), 100 * runs[way].table["rougeL"][0]
        print(f"{name}, {way}: {seconds[way]:.0f} s, {made:,} generations, best {best:.2f} ROUGE-L")
    print(f"racing took {seconds['raced'] / seconds['full']:.0%} of the time")
    scores, rng = runs["full"].outputs.pivot(index="id", columns="setting", values="rougeL"), np.random.default_rng(0)
    settings = {number: runs["full"].setting(number) for number in scores}
    shares, losses = np.array([replay(scores, settings, list(rng.permutation(scores.index))) for _ in range(100)]).T
    print(
        f"100 orderings: {shares.mean():.0%} of the generations; the pick is {100 * losses.mean():.2f} points behind "
        f"on average, {100 * losses.max():.2f} at most, and within 0.5 in {(losses <= 0.005).sum()}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="+", choices=RACES)
    add_data_option(parser)
    parser.add_argument("--rows", type=int, default=200)
    args = parser.parse_args()
    for name in args.races:
        side_by_side(name, args.data, args.rows)


if __name__ == "__main__":
    main()
