"""Full disks, deleted files and closed models: nothing is lost, and the message is true."""

import datetime
import resource
import signal
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import tiny
from transformers.utils import chat_template_utils

import grugkit as gk
from grugkit import cli
from grugkit.cli import commands


def sweep(model, examples, **options):
    return gk.sweep(model, examples[:8], {"num_beams": [2]}, **{"metric": tiny.letters, "holdout": 0, **options})


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # openpyxl's half-written archive
@pytest.mark.parametrize("name", ["table.csv", "table.xlsx", "report.html"])
def test_a_full_disk_leaves_the_earlier_file(model, examples, name):
    results = sweep(model, examples, store=None)
    write = results.report if name.endswith("html") else results.save
    earlier = write(Path("out", name)).read_bytes()
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    try:
        with pytest.raises(OSError):
            write(Path("out", name))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert {file.name: file.read_bytes() for file in Path("out").iterdir()} == {name: earlier}


def test_a_store_that_is_deleted_mid_run_is_not_called_safe(model, examples):
    model.model.get_input_embeddings().register_forward_pre_hook(lambda *_: Path("s.db").unlink(missing_ok=True))
    with pytest.raises(OSError, match="was deleted or moved.*store=") as caught:
        sweep(model, examples, store="s.db")
    assert "safe" not in str(caught.value)


def test_a_folder_that_cannot_be_written_names_the_way_on(model, examples, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")  # modes do not bind the root user

    monkeypatch.setattr(Path, "mkdir", refuse)
    with pytest.raises(OSError, match="cannot create the store .*Permission denied. Pass store="):
        sweep(model, examples)


def test_text_that_no_excel_cell_holds_is_warned_of(model):
    results = sweep(model, [{"id": "b" * 40_000, "input": "a"}], store=None)
    with pytest.warns(UserWarning, match="only the first 32,767 characters.*save as .csv"):
        results.save("o.xlsx", "outputs")
    assert "b" * 40_000 in pd.read_csv(results.save("o.csv", "outputs")).to_csv()


@pytest.mark.parametrize("profile", [None, gk.Profile(system="S")])
def test_a_closed_model_says_so(model, profile):
    model.close()
    with pytest.raises(RuntimeError, match="is closed"):
        model.with_profile(profile)


@pytest.mark.parametrize("kind", [KeyError, AttributeError])
def test_a_programming_error_in_a_command_shows_its_type(kind, monkeypatch, capsys):
    def broken(_):
        raise kind("x")

    monkeypatch.setitem(commands.COMMANDS, "demo", broken)
    assert cli.main(["demo"]) == 2
    told = capsys.readouterr().err
    assert kind.__name__ in told and "--debug" in told
    with pytest.raises(kind):
        cli.main(["--debug", "demo"])
    assert (
        cli.main(["sweep", "./no-model", "none.csv", "--out", "run"]) == 2 and "--debug" not in capsys.readouterr().err
    )


def test_a_template_that_prints_the_date_resumes_the_next_day(model, examples, monkeypatch):
    dated = model.with_profile(model.profile.replace(chat_template="{{ strftime_now('%d %b') }}" + tiny.CHAT))
    first = sweep(dated, examples)
    later = datetime.datetime.now() + datetime.timedelta(days=1)
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: later))
    assert dated.prompt("x").startswith(later.strftime("%d %b"))
    again = sweep(dated, examples)
    assert again.work["reused"] == first.work["tree"] == 16 and again.outputs.equals(first.outputs)
