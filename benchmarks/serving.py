"""The exported handler's speed: a long prefix, a list of inputs, and prompt lookup.

    python benchmarks/serving.py prefix list lookup --data FOLDER

FOLDER holds banking_intents.jsonl, gsm8k.jsonl and scitldr.jsonl. The sides take turns after a warm-up, and the run
fails if their texts differ. Use an idle machine. docs/performance.md has the figures.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import transformers
from measuring import SMOL, SUMMARIZE, Case, add_data_option, as_shots, examples_for, machine, now, write_own_handler

import grugkit as gk
from grugkit.backends.own_handler.endpoint import Endpoint

QUOTE = "Copy the two sentences of this abstract that say most, word for word.\n\n{input}"
PREFIX_TOKENS = 400
TEN_TOKENS = {"min_new_tokens": 10, "max_new_tokens": 10}
LIST = 16
Side = Callable[[Any], list[str]]


def read(file: str, data: str, rows: int) -> pd.DataFrame:
    return examples_for(Case(SMOL, file, "", []), data, rows)


def replies_of(folder: Path, **parameters: Any) -> Side:
    endpoint = Endpoint(folder / "handler.py")
    return lambda inputs: [each["generated_text"] for each in endpoint({"inputs": inputs, "parameters": parameters})]


def exported(model: Any, folder: Path, **fields: Any) -> Side:
    served = model.with_profile(gk.Profile(**fields))
    rows = [{"input": "Hello", "reference": "Hello"}]
    results = gk.sweep(served, rows, [], metric="exact_match", holdout=0, store=None, progress=False)
    return replies_of(results.export(folder))


def compare(title: str, requests: list[Any], slow: Side, quick: Side) -> list[str]:
    """Prints the ratio, and returns the texts."""
    seconds = {slow: 0.0, quick: 0.0}
    texts: dict[Side, list[str]] = {slow: [], quick: []}
    for side in seconds:
        side(requests[0][:2] if isinstance(requests[0], list) else requests[0])
    for request in requests:
        for side in seconds:
            start = now()
            texts[side] += side(request)
            seconds[side] += now() - start
    if texts[slow] != texts[quick]:
        raise SystemExit(f"{title}: the texts differ.")
    ratio = seconds[slow] / seconds[quick]
    print(
        f"{title}: {seconds[slow]:.1f} s against {seconds[quick]:.1f} s, {ratio:.2f}x; {len(texts[slow])} equal texts"
    )
    return texts[slow]


def long_prefix(model: Any, data: str) -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    """As many shots as make the prefix, and the same as turns."""
    shots = []
    turns = []
    for shot in as_shots(read("banking_intents.jsonl", data, 200)[::-1]):
        shots.append(shot)
        turns += [{"role": "user", "content": shot["input"]}, {"role": "assistant", "content": shot["reference"]}]
        tokens = len(model.tokenizer.apply_chat_template(turns)["input_ids"])
        if tokens >= PREFIX_TOKENS:
            break
    print(f"The prefix has {len(shots)} shots and {tokens} tokens.")
    return shots, turns


def prefix(model: Any, data: str, folder: Path) -> None:
    shots, turns = long_prefix(model, data)
    write_own_handler(folder, model, turns)
    export = exported(model, folder / "export", shots=shots, defaults=TEN_TOKENS)
    requests = read("banking_intents.jsonl", data, LIST)["input"].tolist()
    compare("prefix, 10 new tokens", requests, replies_of(folder, **TEN_TOKENS), export)


def lists(model: Any, data: str, folder: Path) -> None:
    shots, _ = long_prefix(model, data)
    cases = {
        "questions, 32 new tokens": ("gsm8k.jsonl", {"defaults": {"max_new_tokens": 32}}),
        "requests after the prefix, 10 new tokens": (
            "banking_intents.jsonl",
            {"shots": shots, "defaults": TEN_TOKENS},
        ),
        "abstracts, 32 new tokens": ("scitldr.jsonl", {"template": SUMMARIZE, "defaults": {"max_new_tokens": 32}}),
    }
    for title, (file, fields) in cases.items():
        export = exported(model, folder / file, **fields)

        def one_by_one(inputs: list[str], export: Side = export) -> list[str]:
            return [text for each in inputs for text in export(each)]

        compare(f"list of {title}", [read(file, data, LIST)["input"].tolist()], one_by_one, export)


def lookup(model: Any, data: str, folder: Path) -> None:
    abstracts = read("scitldr.jsonl", data, 8)["input"].tolist()
    for title, template in {"quoting": QUOTE, "free": SUMMARIZE}.items():
        length = {"max_new_tokens": 96}
        plain = exported(model, folder / title, template=template, defaults=length)
        guessing = length | {"prompt_lookup_num_tokens": 10}
        quick = exported(model, folder / f"{title} lookup", template=template, defaults=guessing)
        texts = compare(f"lookup on {title} summaries", abstracts, plain, quick)
        quoted = [triple in source for text, source in zip(texts, abstracts, strict=True) for triple in triples(text)]
        print(f"  {sum(quoted) / len(quoted):.0%} of their runs of three words are in the source")


def triples(text: str) -> list[str]:
    words = text.split()
    return [" ".join(words[start : start + 3]) for start in range(len(words) - 2)]


BENCHMARKS = {"prefix": prefix, "list": lists, "lookup": lookup}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="+", choices=BENCHMARKS)
    parser.add_argument("--model", default=SMOL)
    add_data_option(parser)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(machine())
    model = gk.load(args.model, dtype="float32")
    for name in args.what:
        with tempfile.TemporaryDirectory() as folder:
            BENCHMARKS[name](model, args.data, Path(folder))


if __name__ == "__main__":
    main()
