"""How often each way to a verdict finds a real gain, on resamples of one recorded sweep.

python benchmarks/verdicts.py --data FOLDER
"""

import argparse

import numpy as np
from measuring import CASES, add_data_option, examples_for

import grugkit as gk
from grugkit.evidence import stats

BASELINE = {"temperature": 0.8, "top_p": 0.95, "max_new_tokens": 64}


def found(gains: np.ndarray, rng: np.random.Generator) -> tuple[bool, bool]:
    """`gains` is [examples, settings]. Whether the simultaneous verdict says better, and the held-out one."""
    held = rng.random(len(gains)) < 0.3
    simultaneous = stats.paired_interval(
        gains[:, gains.mean(axis=0).argmax()], critical=stats.max_t_critical_value(gains)
    )
    return simultaneous[0] > 0, stats.paired_interval(gains[held, gains[~held].mean(axis=0).argmax()])[0] > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    parser.add_argument("--store", help="keep the recorded sweep here")
    args, case = parser.parse_args(), CASES["t5"]
    model, examples = gk.load(case.model, gk.Profile(template=case.template)), examples_for(case, args.data, 200)
    results = gk.sweep(model, examples, case.space, metric="rougeL", baseline=BASELINE, holdout=0, store=args.store)
    scores = results.outputs.pivot(index="id", columns="setting", values="rougeL").to_numpy()
    gains, rng = scores - scores[:, :1], np.random.default_rng(0)
    shares = np.mean([found(rng.choice(gains, 100), rng) for _ in range(1000)], axis=0)
    print(
        f"With a baseline {100 * gains.mean(axis=0).max():.1f} points behind, in 1,000 draws of 100 with replacement:"
    )
    print(f"simultaneous {shares[0]:.0%}, held-out {shares[1]:.0%}")


if __name__ == "__main__":
    main()
