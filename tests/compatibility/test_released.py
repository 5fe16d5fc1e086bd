"""What was released keeps working: its names, its arguments, and the files that it wrote."""

import contextlib
import json
import re
import shutil
import sqlite3
from pathlib import Path

import pytest
import released
import second_release
import tiny

import grugkit as gk
from grugkit.backends.local.joining import handler_source
from grugkit.backends.own_handler import endpoint
from grugkit.evidence.comparing import FEW_EXAMPLES

FIXTURES = Path(__file__).parent / "format_1"
LATER_SENTENCES = re.compile(rf" A request decodes .*?\.(?= |$)| {re.escape(FEW_EXAMPLES)}")
SECOND = json.loads((second_release.FIXTURES / "results.json").read_text())


@pytest.fixture(params=[released.FIXTURES, second_release.FIXTURES], ids=lambda folder: folder.name)
def names(request):
    return dict(map(json.loads, (request.param / "names.jsonl").read_text().splitlines()))


def assert_still_takes(name, now, then):
    added = [argument for argument in now or () if argument not in then]
    assert then is None or [argument for argument in now if argument in then] == then, name
    for argument in added:  # it must be optional, and must not move the others
        assert argument[2] and (argument[1] == "KEYWORD_ONLY" or now.index(argument) >= len(then)), name


def test_every_released_name_takes_its_released_arguments(names):
    for name, then in names.items():
        if ":" in name:
            found = released.lookup(name)
            assert_still_takes(name, then and released.arguments(found), then)


def test_every_released_flag_is_there_with_its_default(names):
    then = {name: value for name, value in names.items() if ":" not in name}
    assert len(then) > 40 and released.flags().items() >= then.items()


@pytest.mark.parametrize("which", released.SWEEPS)
def test_a_released_store_opens_whole_and_its_sweep_resumes_without_generating(which, tmp_path):
    store = shutil.copy(released.FIXTURES / "store.sqlite", "s.db")
    expected = json.loads((released.FIXTURES / "results.json").read_text())[which]
    opened = released.summary(gk.Results.open(store, which))
    assert {**opened, "verdict": LATER_SENTENCES.sub("", opened["verdict"])} == expected
    resumed = released.sweep(which, tmp_path, store)
    assert (resumed.work["tree"], resumed.work["generate"]) == (0, 0) and resumed.work["reused"] > 30
    assert {**released.summary(resumed), "verdict": ""} == {**expected, "verdict": ""}
    assert resumed.verdict.tried_before == len(released.SWEEPS) - 1  # the store knows this candidate as its own


def test_a_version_1_store_opens_whole():
    results = gk.Results.open(shutil.copy(FIXTURES / "store.sqlite", "s.db"))
    expected = json.loads((FIXTURES / "expected.json").read_text())
    assert results.best == expected["best"] and results.outputs["output"].tolist() == expected["outputs"]
    assert results.table["rougeL"].tolist() == pytest.approx(expected["rougeL"])
    assert (results.verdict.outcome, results.verdict.gain) == (expected["outcome"], pytest.approx(expected["gain"]))
    again = json.loads((results.export("out") / "handler_config.json").read_text())
    assert again["profile"].items() >= json.loads((FIXTURES / "handler_config.json").read_text())["profile"].items()


def test_a_version_1_config_loads_whole_and_serves(tmp_path):
    saved = json.loads((FIXTURES / "handler_config.json").read_text())["profile"]
    folder = tiny.save(tmp_path / "m")
    model = gk.load(folder, FIXTURES / "handler_config.json")
    assert model.profile.to_dict().items() >= saved.items()
    shutil.copy(FIXTURES / "handler_config.json", folder)
    (folder / "handler.py").write_text(handler_source())
    reply = endpoint.Endpoint(folder / "handler.py")({"inputs": "Hi", "parameters": {"seed": 5}})
    prompt = "<bos><|user|>Summarize: Hi<|end|><|assistant|>"
    assert reply == [{"generated_text": tiny.text_of(folder, prompt, 5, do_sample=True, top_p=0.95, max_new_tokens=24)}]


@pytest.mark.parametrize("which", second_release.SWEEPS)
def test_the_second_releases_store_opens_whole_and_resumes_without_generating(which, tmp_path):
    store = shutil.copy(second_release.FIXTURES / "store.sqlite", "s.db")
    opened = second_release.summary(gk.Results.open(store, which))
    opened["verdict"] = re.sub(r" (It sets|A request decodes) .*?\.(?= |$)", "", opened["verdict"])
    assert opened == SECOND[which]
    with contextlib.closing(sqlite3.connect(store)) as db:
        counts = "SELECT (SELECT count(*) FROM generations), (SELECT count(*) FROM scores), count(*) FROM judged"
        before = db.execute(counts).fetchone()
        resumed = second_release.sweep(which, tmp_path, store)
        assert db.execute(counts).fetchone() == before
    assert (resumed.work["tree"], resumed.work["generate"]) == (0, 0) and resumed.work["reused"] > 30
    assert {**second_release.summary(resumed), "verdict": ""} == {**SECOND[which], "verdict": ""}


def test_the_second_releases_runs_are_listed_and_compared_as_they_were():
    now = second_release.comparisons(shutil.copy(second_release.FIXTURES / "store.sqlite", "s.db"))
    then = SECOND["comparisons"]
    assert (now["runs"], now["table"]) == (then["runs"], then["table"])
    for sentence in ("verdict", "against"):  # their wording may change
        assert re.findall(r"[-+]?\d+\.\d{3}", now[sentence]) == re.findall(r"[-+]?\d+\.\d{3}", then[sentence]) != []
    for name, arguments in then["names"].items():
        assert_still_takes(name, now["names"][name], arguments)


@pytest.mark.parametrize("which", second_release.EXPORTED)
def test_the_second_releases_exports_are_written_and_served_as_they_were(which, tmp_path):
    saved = (second_release.FIXTURES / f"{which.replace(' ', '_')}_config.json").read_text()
    saved = saved.replace("/models", str(tmp_path))
    results = second_release.sweep(which, tmp_path, shutil.copy(second_release.FIXTURES / "store.sqlite", "s.db"))
    folder = results.export(tmp_path / "out", setting=results.best)
    now, then = json.loads((folder / "handler_config.json").read_text()), json.loads(saved)
    for section in then.keys() - {"evidence", "files"}:
        assert now[section] == then[section]
    assert now["files"].keys() == then["files"].keys()
    assert now["evidence"].keys() >= then["evidence"].keys()
    assert now["evidence"]["verdict"].keys() >= then["evidence"]["verdict"].keys()
    (folder / "handler_config.json").write_text(saved)
    handler = endpoint.Endpoint(folder / "handler.py")
    assert [handler(request) for request in second_release.REQUESTS] == SECOND["replies"][which]


def test_the_second_releases_run_exports_for_its_target():
    store = shutil.copy(second_release.FIXTURES / "store.sqlite", "s.db")
    folder = gk.Results.open(store, "target").export("out", setting={"temperature": 0.8})
    assert "--temp 0.8" in (folder / "serve.sh").read_text()
