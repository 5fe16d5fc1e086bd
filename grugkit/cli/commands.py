"""What each command does. Imports wait until they are needed, so that `--help` is quick."""

import argparse
import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import grugkit as gk

from ..common.files import replacing
from . import models
from .parser import STORE_NAME, build_parser

OUTPUTS = ("table.csv", "outputs.csv", "ranking.png", "report.html")
TUNE_FLAGS = ("holdout", "group", "seed", "name", "target", "as_served", "max_rows")  # the same as in Python
SWEEP_FLAGS = (*TUNE_FLAGS, "samples", "verdict", "race", "trials", "engine", "workers", "cluster", "gpus_per_worker")
EXPORT_FLAGS = ("handler", "overwrite", "with_examples")
DEMO_MODEL = "google/flan-t5-small"
DEMO_PROFILE: dict[str, Any] = {  # what one would write by hand
    "template": "What is this support ticket about? {input}",
    "choices": ["billing", "cancel", "defect", "delivery", "login", "refund"],
}


def demo(args: argparse.Namespace) -> int:
    out = Path(args.out)
    _claim(out, overwrite=False)
    examples = gk.read_examples("tickets").iloc[: args.limit]
    results = gk.tune(DEMO_MODEL, examples, profile=gk.Profile(**DEMO_PROFILE), store=out / STORE_NAME)
    _finish(results, out, checks=3, with_examples=True)
    return 0


def tune(args: argparse.Namespace) -> int:
    from .metrics import parse_metrics

    metrics = parse_metrics(args.metric) if args.metric else None
    flags = {name: getattr(args, name) for name in (*TUNE_FLAGS, "minutes", "task", "instruction")}
    return _tune_and_export(args, functools.partial(gk.tune, metric=metrics, **flags), [])


def sweep(args: argparse.Namespace) -> int:
    from ..backends.prompts import template_fields
    from ..builtin_profiles import as_profile
    from ..space import MAX_SETTINGS, check_values, grids
    from .metrics import parse_metrics

    space = _space(args)
    flags = {name: getattr(args, name) for name in SWEEP_FLAGS}
    flags["max_settings"] = args.max_settings or MAX_SETTINGS
    listed = grids(space or [], flags["max_settings"])
    check_values(listed, as_profile(args.profile))
    fields = template_fields({"template": template} for grid in listed for template in grid.get("template", ()))
    metrics = parse_metrics(args.metric or ["rougeL"])
    return _tune_and_export(args, functools.partial(gk.sweep, space=space, metric=metrics, **flags), fields)


def _tune_and_export(args: argparse.Namespace, search: Callable[..., "gk.Results"], template_fields: list[str]) -> int:
    from ..builtin_profiles import as_profile
    from ..examples.reading import read_for_templates
    from ..space import check_values
    from .spacefiles import parse_requirements, parse_setting

    # All that can be checked without the model comes first.
    require = parse_requirements(args.require or ())
    baseline = parse_setting(args.baseline) if args.baseline else {}
    check_values([{name: [value] for name, value in baseline.items()}], as_profile(args.profile))
    references = [Path(name) if Path(name).suffix and Path(name).is_file() else name for name in args.reference or ()]
    fields = as_profile(args.profile).replace(**models.prompt_flags(args)).fields + template_fields
    options = {"input": args.input, "reference": references, "encoding": args.encoding, "sheet": args.sheet}
    examples = read_for_templates(args.data, fields, **options)
    out = Path(args.out)
    _claim(out, args.overwrite)
    _check_export_flags(args)
    server = models.connect(args.confirm_on, args) if args.confirm_on else None

    with models.load(args) as model:
        store = args.store or out / STORE_NAME
        results = search(model, examples.iloc[: args.limit], baseline=baseline, require=require, store=store)
        if server:
            results.confirm(results.best, on=server)
        _finish(
            results,
            out,
            setting={"verdict": None, "best": results.best, "baseline": results.baseline}[args.export],
            **{name: getattr(args, name) for name in (*EXPORT_FLAGS, "generation_config", "checks")},
        )
    return 0


def rescore(args: argparse.Namespace) -> int:
    from .metrics import parse_metrics

    if not (args.metric or args.model):
        raise ValueError("rescore needs --metric, to rank by another, or --model, to judge the run's winner")
    metrics = parse_metrics(args.metric) if args.metric else None
    old = _open(args.run, args.store)
    if args.out:
        _claim(Path(args.out), args.overwrite)
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(models.load_for_run(old._run, args)) if args.model else None
        results = old.rescore(metrics, model)
        if args.out:
            _finish(results, Path(args.out), **{name: getattr(args, name) for name in EXPORT_FLAGS})
        else:
            print(f"{results}\n")
    print(f"It is run {results.number} in the store.")
    return 0


def _space(args: argparse.Namespace) -> list[dict[str, Any]] | None:
    from .spacefiles import parse_space

    if args.baseline_only and args.space:
        raise ValueError("--baseline-only tries no other setting, so it cannot go with --space")
    if args.baseline_only:
        return [{}]
    if args.space:
        return [grid for text in args.space for grid in parse_space(text)]
    return None


def _check_export_flags(args: argparse.Namespace) -> None:
    is_server = models.is_url(args.model)
    if (is_server or args.target != "handler") and (args.checks or args.generation_config):
        raise ValueError("--checks and --generation-config go with a handler.py, and this export is for a server")
    if args.kind and not (is_server or args.confirm_on):
        raise ValueError("--kind describes a server, so give its URL as the model or with --confirm-on")


def _claim(out: Path, overwrite: bool) -> None:
    """Refuse, before the slow work, a folder where the results would replace somebody else's files."""
    marker = out / ".grugkit-output"
    taken = [name for name in (*OUTPUTS, "endpoint") if (out / name).exists()]
    if taken and not (overwrite or marker.exists()):
        raise FileExistsError(f"{out} already holds {', '.join(taken)}; choose another --out, or pass --overwrite")
    out.mkdir(parents=True, exist_ok=True)
    marker.write_text("grugkit replaces its own results in this folder.\n")


def _finish(results: "gk.Results", out: Path, **export: Any) -> None:
    table, outputs, figure, report = (out / name for name in OUTPUTS)
    print(f"\n{results}\n", flush=True)
    results.save(table)
    results.save(outputs, "outputs")
    with replacing(figure) as draft:
        results.plot().savefig(draft, dpi=150)
    results.report(report)
    is_exported = results.export(out / "endpoint", **export) == (out / "endpoint").expanduser()
    print(f"Wrote {', '.join(OUTPUTS)}{' and endpoint/' if is_exported else ''} in {out}.")


def audit(args: argparse.Namespace) -> int:
    report = gk.audit(args.folder, form=models.form_of(args), field=args.field)
    print(report)
    return 1 if report.findings else 0


def check(args: argparse.Namespace) -> int:
    from ..export import checking

    checks = checking.check(args.folder)
    edited = checking.why_evidence_is_stale(args.folder)
    if edited:
        print(edited)
    for number, result in enumerate(checks, 1):
        if not result.passed:
            print(f"Request {number} failed: {result.request!r:.300}")
            print(f"  {result.error}" if result.error else f"  expected {result.expected!r}\n  got      {result.got!r}")
    passed = sum(result.passed for result in checks)
    if checks[0].expected is not None:
        print(f"{passed} of {len(checks)} replies are as they were at export.")
        if any(not result.passed and not result.error for result in checks):
            print("Other weights, hardware, dtypes or library versions can change the text: see tuning.json.")
    elif passed:
        print(
            f"The handler loads and answers: {checks[0].got!r:.300}\nNo replies were saved to compare with; export "
            "with checks=3."
        )
    return 0 if passed == len(checks) else 1


def runs(args: argparse.Namespace) -> int:
    table = gk.runs(_store_at(args.path))
    table = table.assign(finished=[f"{when:%Y-%m-%d %H:%M} UTC" for when in table["finished"]]).fillna({"name": ""})
    print(table.round(3).to_string(index=False) if len(table) else "The store holds no finished run.")
    return 0


def compare(args: argparse.Namespace) -> int:
    from ..evidence.between_runs import gate

    verdict = gate(_open(args.old, args.store)._run, _open(args.new, args.store)._run, args.margin)
    print(verdict.as_text(headline=verdict.on_loss))
    return 0 if verdict.no_worse else 1


def _store_at(place: str | None) -> Path:
    from ..tuning.store import DEFAULT_PATH

    path = Path(place or DEFAULT_PATH).expanduser()
    return path / STORE_NAME if path.is_dir() else path


def _open(which: str, store: str | None) -> "gk.Results":
    """Open a run by its folder, store, number or name. With --store, a name wins over a folder."""
    if _store_at(which).is_file() and not (store and which in set(gk.runs(_store_at(store))["name"])):
        return gk.Results.open(_store_at(which))
    if not _store_at(store).is_file():
        raise FileNotFoundError(
            f"{which} is neither a store nor a sweep's folder, and there is no store at {_store_at(store)} to hold a "
            "run of that name; see --store"
        )
    return gk.Results.open(_store_at(store), which)


COMMANDS = {
    "demo": demo,
    "tune": tune,
    "sweep": sweep,
    "rescore": rescore,
    "audit": audit,
    "check": check,
    "runs": runs,
    "compare": compare,
}


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
            return COMMANDS[args.command](args)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if args.debug:
            raise
        if isinstance(error, ValueError | OSError | ImportError | MemoryError | FloatingPointError):
            print(f"grugkit: {error}", file=sys.stderr)
        else:
            print(f"grugkit: {type(error).__name__}: {error}\nRun it with --debug to see where.", file=sys.stderr)
        return 2
