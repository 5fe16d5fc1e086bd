"""`tune` beside DSPy's optimisers: the same model, the same rows and the same minutes. DSPy's runs on llama-server.

    python benchmarks/with_dspy.py banking_intents --minutes 3 --data FOLDER --python ENVIRONMENT/bin/python

That environment needs `pip install dspy`, which grugkit does not depend on. It runs `dspy_program.py`, whose outputs
are scored here, by `tune`'s metric.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import pandas as pd
import peers
from hand_written import CASES
from measuring import SMOL
from scipy import stats

import grugkit as gk
from grugkit.backends.own_handler.endpoint import Endpoint

PROGRAM = Path(__file__).with_name("dspy_program.py")
SLOTS = 4
TUNING_ROWS = 200
HELD_OUT_ROWS = 40
INSTRUCTIONS = {
    "banking_intents": "A customer wrote this to their bank. Which intent does it have?",
    "snips_ratings": CASES["snips_ratings"].template.partition("\n")[0],
}


def scores_when_served(tuned: gk.Results, held_out: pd.DataFrame, metric: gk.Metric) -> pd.Series:
    """Through the export, since a short budget judges only some of these rows."""
    with tempfile.TemporaryDirectory() as folder:
        serve = Endpoint(tuned.export(folder, setting=tuned.best, with_examples=True) / "handler.py")
        replies = serve({"inputs": held_out["input"].tolist()})
    pairs = zip(replies, held_out.to_dict("records"), strict=True)
    return pd.Series({row["id"]: metric(reply["generated_text"], row) for reply, row in pairs})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set", choices=INSTRUCTIONS)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--python", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--optimisers", nargs="*", default=["BootstrapFewShot", "GEPA"])
    args = parser.parse_args()
    table = gk.read_examples(args.data / f"{args.set}.jsonl")[: TUNING_ROWS + HELD_OUT_ROWS]
    table["split"] = ["train"] * TUNING_ROWS + ["test"] * HELD_OUT_ROWS
    with gk.load(SMOL) as model:
        tuned = gk.tune(model, table, minutes=args.minutes, store=None, progress=False)
        print(tuned.verdict, flush=True)
        metric = gk.Metric(tuned.verdict.metric)
        winner = scores_when_served(tuned, table[TUNING_ROWS:], metric)
    print(f"{args.set}, tune: {winner.mean():.3f} on {len(winner)} held-out rows", flush=True)
    records = table.to_dict("records")
    rows = {"tuning": records[:TUNING_ROWS], "held_out": records[TUNING_ROWS:]}
    task = {"set": args.set, "instruction": INSTRUCTIONS[args.set], "minutes": args.minutes, **rows}

    peers.CORES = int(os.environ.get("OMP_NUM_THREADS", peers.CORES))
    with tempfile.TemporaryDirectory() as folder:
        with gk.load(SMOL) as model:
            peers.write_gguf(model.model, model.tokenizer, Path(folder, "f32.gguf"))
        quantise = ["llama-quantize", Path(folder, "f32.gguf"), Path(folder, "q8.gguf"), "Q8_0"]
        subprocess.run(quantise, check=True, capture_output=True)
        with peers.serving(Path(folder, "q8.gguf"), SLOTS, tokens=2048) as url:
            for optimiser in args.optimisers:
                given = json.dumps(task | {"url": url, "optimiser": optimiser, "threads": SLOTS})
                done = subprocess.run(
                    [args.python, PROGRAM], input=given, stdout=subprocess.PIPE, text=True, check=True
                )
                found = json.loads(done.stdout.splitlines()[-1])
                pairs = zip(found["outputs"], rows["held_out"], strict=True)
                scores = pd.Series({row["id"]: metric(text, row) for text, row in pairs})
                lead = winner[scores.index] - scores
                low, high = stats.ttest_1samp(lead, 0).confidence_interval()
                print(
                    f"{args.set}, {optimiser}: {scores.mean():.3f} on {len(scores)} held-out rows, after "
                    f"{found['seconds']:.0f} s, with {found['prompt_tokens']:.0f} prompt tokens and "
                    f"{found['outputs'].count('')} unread replies; tune leads by {lead.mean():+.3f} "
                    f"({low:+.3f} to {high:+.3f})",
                    flush=True,
                )


if __name__ == "__main__":
    main()
