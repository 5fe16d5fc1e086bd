"""What candidates and a schema gain over the best plain setting, on held-out examples of four public sets.

    python benchmarks/gains.py --data FOLDER

FOLDER holds scitldr.jsonl, e2e_restaurants.jsonl, svamp.jsonl and snips_ratings.jsonl. It takes about an hour on one
core, and resumes from its store. docs/candidates.md has the figures.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

from measuring import EXTRACT, RATING, SMOL, SUMMARIZE, T5, machine

import grugkit as gk

DESCRIBE = "Describe this restaurant in one sentence, using every fact.\n\n{input}"
SOLVE = '{input}\n\nWork it out briefly, and end with "The answer is ...".'
PLAIN = [{"num_beams": [1, 2, 4]}, {"temperature": [0.5]}]
CONSENSUS = {"temperature": [0.5], "candidates": [4, 8, 16]}
GREEDY_SCHEMA = {"json_schema": RATING, "num_beams": [1]}
VOTING = {"temperature": [0.5], "candidates": [4, 8], "select": ["vote_number"]}


class Trial(NamedTuple):
    data: str
    rows: int
    model: str
    template: str
    max_new_tokens: int
    metric: str
    plain: Any
    new: dict[str, Any]


TRIALS = {
    "scitldr": Trial("scitldr", 300, T5, SUMMARIZE, 48, "rouge1", PLAIN, CONSENSUS),
    "snips": Trial("snips_ratings", 200, SMOL, EXTRACT, 48, "json_fields", PLAIN, GREEDY_SCHEMA),
    "snips-shots": Trial("snips_ratings", 200, SMOL, EXTRACT, 48, "json_fields", {"shots": [2]}, GREEDY_SCHEMA),
    "e2e": Trial("e2e_restaurants", 160, SMOL, DESCRIBE, 56, "rouge1", PLAIN, CONSENSUS),
    "svamp": Trial("svamp", 160, "ibm-granite/granite-4.0-350m", SOLVE, 112, "number_match", PLAIN[1:], VOTING),
}


def measure(trial: Trial, folder: Path, store: str) -> str:
    """Both sweeps choose on one half of the examples, and the other half judges the best of each."""
    examples = gk.read_examples(folder / f"{trial.data}.jsonl")[: trial.rows]
    profile = gk.Profile(template=trial.template, defaults={"do_sample": False, "max_new_tokens": trial.max_new_tokens})
    options: dict[str, Any] = {"metric": trial.metric, "holdout": 0.5, "store": store}
    with gk.load(trial.model, profile) as model:
        plain = gk.sweep(model, examples, trial.plain, **options)
        results = gk.sweep(model, examples, trial.new, baseline=plain.best, **options)
        table = results.table
        verdict = results.confirm(table[~table["baseline"]].iloc[0])
    return f"{plain}\n{results}\nThe best new setting: {verdict}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trials", nargs="*", default=list(TRIALS), help=f"any of {', '.join(TRIALS)}")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--store", default=".grugkit/gains.sqlite")
    args = parser.parse_args()
    print(machine())
    for name in args.trials:
        print(f"{name}:\n{measure(TRIALS[name], args.data, args.store)}", flush=True)


if __name__ == "__main__":
    main()
