"""The commands and their flags."""

import argparse
from collections.abc import Callable
from typing import Any

import grugkit as gk

STORE_NAME = "store.sqlite"
TASKS = ("classification", "multi_label", "multiple_choice", "number", "json", "tool_call", "short_answer", "text")
METRIC_HELP = "a name, with any options: 'json_fields key=rating'; repeat it to add more; the first ranks"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="grugkit", description=gk.__doc__)
    parser.add_argument("--version", action="version", version=f"grugkit {gk.__version__}")
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")
    commands = parser.add_subparsers(required=True, dest="command", metavar="command")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose)

    add = command("demo", "Tune a small model on bundled support tickets, and export the handler.").add_argument
    add("--out", default="grugkit-demo", help="the folder to write (default: %(default)s)")
    add("--limit", type=_positive, metavar="N", help="use only the first N examples")

    add = command("tune", "Find the best prompt and settings for your examples, and export the handler.").add_argument
    _add_tuning_arguments(add)
    add("--metric", action="append", help=f"{METRIC_HELP} (default: what suits the references)")
    add("--instruction", action="append", help="your own sentence on what the model is to do; repeat it for several")
    add("--task", choices=TASKS, help="what the references are (default: the only one that fits them)")
    add("--minutes", type=float, help="a budget, in which it searches more widely (default: a short search)")

    add = command("sweep", "Try the settings that you list on your examples, and export the handler.").add_argument
    _add_tuning_arguments(add)
    add(
        "--space",
        action="append",
        metavar="GRID",
        help="'num_beams=1,2,4 repetition_penalty=1.0,1.2', or a JSON, YAML or TOML file; repeat it to add grids",
    )
    add("--baseline-only", action="store_true", help="try no other setting, as for `grugkit compare`")
    add("--verdict", choices=("holdout", "simultaneous"), default="holdout", help="the latter suits a small set")
    add("--metric", action="append", help=f"{METRIC_HELP} (default: rougeL)")
    add("--samples", type=_positive, default=1, help="draws for each example under a sampled setting")
    add("--race", action="store_true", help="drop settings that are clearly behind")
    add("--trials", type=_positive, help="the budget for ranges such as temperature=0.2..1.0")
    add("--workers", type=_positive, help="spread over this many Ray actors")
    add("--cluster", metavar="ADDRESS", help="a running Ray cluster")
    add("--gpus-per-worker", type=_positive, default=1, help="for a model that needs several")
    add("--engine", choices=("auto", "tree", "generate"), default="auto")
    add("--max-settings", type=_positive, help="the largest space to accept")

    add = command(
        "rescore", "Rank a finished sweep's generations by other metrics, with no need of its model."
    ).add_argument
    add("run", metavar="RUN", help="a sweep's --out folder or a store, for its latest run; or a run's number or name")
    add("--metric", action="append", help=f"{METRIC_HELP}; by default the run's own")
    add("--store", help="in which to look up a number or a name (default: .grugkit/store.sqlite)")
    add("--model", help="the run's model, folder or URL, to confirm a new winner on the held-out examples")
    add("--out", help="a folder for the table, figure, report and the export, endpoint/")
    _add_model_and_export_arguments(add)

    add = command(
        "audit", "Run your own handler.py on probe requests, and report its real defaults and its faults."
    ).add_argument
    add("folder")
    _add_format_arguments(add)

    add = command("check", "Load an export as the endpoint does, and replay the requests that it saved.").add_argument
    add("folder")

    add = command("runs", "List the finished sweeps in a store.").add_argument
    add("path", nargs="?", metavar="STORE", help="a store, or a sweep's --out folder (default: .grugkit/store.sqlite)")

    add = command("compare", "Fail unless what NEW would export is shown to be no worse than OLD's.").add_argument
    add("old", metavar="OLD", help="a sweep's --out folder or a store, for its latest run; or a run's number or name")
    add("new", metavar="NEW", help="likewise")
    add("--margin", type=float, default=0.0, help="the loss to accept, in the units of OLD's first metric (default: 0)")
    add("--store", help="in which to look up a number or a name (default: .grugkit/store.sqlite)")
    return parser


def _add_tuning_arguments(add: Callable[..., Any]) -> None:
    """Add the arguments that `tune` and `sweep` share."""
    add("model", help="a Hub id, a model's folder, a folder with your own handler.py, or a server's URL")
    add("data", help="a JSONL, JSON, CSV, TSV, xlsx or Parquet file, or a bundled set's name")
    add("--out", required=True, help="the folder for the table, figure, report and the export, endpoint/")
    add(
        "--require",
        action="append",
        metavar="LIMIT",
        help="the winner must meet it: 'cut_off<=0.05'; repeat for more",
    )
    add("--name", help="of this run in its store")
    add("--baseline", metavar="SETTING", help="what is served today: 'temperature=0.7 max_new_tokens=64'")
    add("--profile", help="a built-in's name or a handler config")
    add("--template", help=r"wraps each input: 'Summarize: {input}'; \n is a line break")
    add("--system", help="a system prompt")
    add("--shorten", choices=("end", "middle"), help="where an input loses text if it is too long (default: refuse it)")
    add(
        "--input",
        action="append",
        metavar="COLUMN",
        help="the input column, if it has no usual name, or a path such as translation.en; repeat it for several",
    )
    add(
        "--reference",
        action="append",
        metavar="COLUMN",
        help="likewise, or a text file with a line for each input; repeat it for several",
    )
    add("--encoding", help="of a text file that is not Unicode")
    add("--sheet", help="of a workbook that has several")
    add("--limit", type=_positive, metavar="N", help="use only the first N examples")
    add(
        "--holdout",
        type=_share_or_name,
        help="the share held out for the verdict, or a value of the column 'split' (default: its test rows, or 0.3)",
    )
    add("--group", metavar="COLUMN", help="rows that share this column's value stay in one split")
    add("--seed", type=int, default=0, help="for sampling and searching; it does not move the split")
    add("--as-served", action="store_true", help="in 16 bits, run the held-out examples one request at a time")
    add("--max-rows", type=_positive, help="the most sequences in one forward call")
    add("--store", help=f"the SQLite file that makes a sweep resumable (default: OUT/{STORE_NAME})")
    add("--dtype", help="float32, bfloat16 or float16")
    add("--quantize", choices=("4bit", "8bit"), help="for a model that would not fit otherwise")
    add("--revision", help="a Hub branch, tag or commit")
    add("--ignore-handler", action="store_true", help="use the model in a folder, and not its handler.py")
    add(
        "--export",
        choices=("verdict", "best", "baseline"),
        default="verdict",
        help="the setting to export (default: as the verdict says)",
    )
    add("--target", choices=("handler", "vllm", "llama.cpp", "ollama"), default="handler", help="what will serve it")
    add("--confirm-on", metavar="URL", help="take the verdict on this server")
    add(
        "--kind",
        choices=("handler", "vllm", "llama.cpp", "openai"),
        help="of the server; its token is in GRUGKIT_TOKEN",
    )
    add("--served-model", metavar="NAME", help="which of the server's models")
    add("--same-model", action="store_true", help="resume even if the server's answer to its probe has changed")
    add("--concurrency", type=_positive, default=4, help="requests to the server at once (default: %(default)s)")
    add("--timeout", type=float, default=120.0, help="seconds to wait for a reply (default: %(default)s)")
    add("--generation-config", action="store_true", help="also export generation_config.json")
    add("--checks", type=_positive, default=0, metavar="N", help="save N inputs and replies for `grugkit check`")
    _add_model_and_export_arguments(add)


def _add_model_and_export_arguments(add: Callable[..., Any]) -> None:
    """Add the arguments that `rescore` has too."""
    add("--device", help="cpu, cuda, cuda:N or mps (default: the best present)")
    add("--trust-remote-code", action="store_true", help="run code from the model's repository")
    add("--handler", choices=("plain", "full"), default="plain", help="full exports every feature, needed or not")
    add("--overwrite", action="store_true", help="replace files that grugkit did not write")
    add("--with-examples", action="store_true", help="let the export hold rows of yours that were picked as shots")
    _add_format_arguments(add)


def _add_format_arguments(add: Callable[..., Any]) -> None:
    add("--form", metavar="JSON", help="""your handler's request, such as '{"inputs": {"text": "{input}"}}'""")
    add("--field", help="the field of your handler's reply that holds the text, if it is not detected")


def _share_or_name(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text!r}")
    return int(text)
