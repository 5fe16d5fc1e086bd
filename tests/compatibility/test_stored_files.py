"""The stores and configs of each release open, resume and serve."""

import contextlib
import copy
import json
import re
import shutil
import sqlite3
from pathlib import Path

import pytest
import release_3c735cb as released
import release_575cf40 as second_release
import release_823c377 as third_release
import release_a21e62a as fourth_release
import tiny
from handling import exported, handler_of, served

import grugkit as gk
from grugkit.export.checking import why_evidence_is_stale
from grugkit.formats import read_record
from grugkit.profiles.parameters import LIBRARY

FIXTURES = Path(__file__).parent / "format_1"
FIGURE = re.compile(r"[-+]?\d+\.\d{3}")
FOURTH = json.loads((fourth_release.FIXTURES / "results.json").read_text())
THIRD = json.loads((third_release.FIXTURES / "results.json").read_text())
SECOND = json.loads((second_release.FIXTURES / "results.json").read_text())


def data(summary):
    """Without the verdict, with the decoded tokens under their old name, and with notes in today's words."""
    summary = copy.deepcopy(summary)
    for table in (summary["outputs"], summary["table"]):
        if "decoded_tokens" in table:
            table["cost"] = table.pop("decoded_tokens")
    if "notes" in summary:
        summary["notes"] = [note.replace("worked examples", "few-shot examples") for note in summary["notes"]]
    return summary | {"verdict": ""}


def figures(sentence):
    """Releases word a verdict in other ways, and the earlier ones let an interval pass 1."""
    numbers = [max(min(float(text), 1), -1) if text[0] in "+-" else text for text in FIGURE.findall(sentence)]
    return (
        sentence.partition(":")[0],
        numbers,
        re.findall(r"(\d+) (?:other setting|other candidate|held-out \w+ would)", sentence),
    )


def facts(summary):
    return data(summary) | {"verdict": figures(summary["verdict"])}


def in_full(profile):
    """A config of format 1 also states the defaults that are transformers' own."""
    profile = gk.Profile.from_dict(profile)
    return profile.replace(defaults=LIBRARY | profile.defaults)


@pytest.mark.parametrize("which", released.SWEEPS)
def test_a_released_store_opens_whole_and_its_sweep_resumes_without_generating(which, tmp_path):
    store = shutil.copy(released.FIXTURES / "store.sqlite", "s.db")
    expected = json.loads((released.FIXTURES / "results.json").read_text())[which]
    opened = released.summary(gk.Results.open(store, which))
    assert facts(opened) == facts(expected)
    resumed = released.sweep(which, tmp_path, store)
    assert (resumed.work["tree"], resumed.work["generate"]) == (0, 0) and resumed.work["reused"] > 30
    assert data(released.summary(resumed)) == data(expected)
    assert resumed.verdict.tried_before == len(released.SWEEPS) - 1  # the store knows this candidate as its own


def test_a_version_1_store_opens_whole():
    results = gk.Results.open(shutil.copy(FIXTURES / "store.sqlite", "s.db"))
    expected = json.loads((FIXTURES / "expected.json").read_text())
    assert results.best == expected["best"] and results.outputs["output"].tolist() == expected["outputs"]
    assert results.table["rougeL"].tolist() == pytest.approx(expected["rougeL"])
    assert (results.verdict.outcome, results.verdict.gain) == (expected["outcome"], pytest.approx(expected["gain"]))


@pytest.mark.hub
def test_a_version_1_store_exports_as_it_did():
    results = gk.Results.open(shutil.copy(FIXTURES / "store.sqlite", "s.db"))
    again = json.loads((results.export("out") / "handler_config.json").read_text())
    then = json.loads((FIXTURES / "handler_config.json").read_text())
    assert in_full(again["profile"]) == in_full(then["profile"])


def test_a_version_1_config_loads_whole_and_serves(tmp_path):
    saved = json.loads((FIXTURES / "handler_config.json").read_text())["profile"]
    folder = tiny.save(tmp_path / "m")
    model = gk.load(folder, FIXTURES / "handler_config.json")
    assert json.loads(json.dumps(vars(model.profile))).items() >= saved.items()
    reply = served(exported(model))({"inputs": "Hi", "parameters": {"seed": 5}})
    prompt = "<bos><|user|>Summarize: Hi<|end|><|assistant|>"
    assert reply == [{"generated_text": tiny.text_of(folder, prompt, 5, do_sample=True, top_p=0.95, max_new_tokens=24)}]


@pytest.mark.parametrize("which", second_release.SWEEPS)
def test_the_second_releases_store_opens_whole_and_resumes_without_generating(which, tmp_path):
    store = shutil.copy(second_release.FIXTURES / "store.sqlite", "s.db")
    opened = second_release.summary(gk.Results.open(store, which))
    assert facts(opened) == facts(SECOND[which])
    with contextlib.closing(sqlite3.connect(store)) as db:
        counts = "SELECT (SELECT count(*) FROM generations), (SELECT count(*) FROM scores), count(*) FROM judged"
        before = db.execute(counts).fetchone()
        resumed = second_release.sweep(which, tmp_path, store)
        assert db.execute(counts).fetchone() == before
    assert (resumed.work["tree"], resumed.work["generate"]) == (0, 0) and resumed.work["reused"] > 30
    assert data(second_release.summary(resumed)) == data(SECOND[which])


def test_the_second_releases_runs_are_listed_and_compared_as_they_were():
    now = second_release.comparisons(shutil.copy(second_release.FIXTURES / "store.sqlite", "s.db"))
    then = SECOND["comparisons"]
    assert (now["runs"], now["table"]) == (then["runs"], then["table"])
    for sentence in ("verdict", "against"):  # their wording may change
        assert figures(now[sentence])[1:] == figures(then[sentence])[1:]


@pytest.mark.parametrize("which", second_release.EXPORTED)
def test_the_second_releases_exports_are_written_and_served_as_they_were(which, tmp_path):
    saved = (second_release.FIXTURES / f"{which.replace(' ', '_')}_config.json").read_text()
    saved = saved.replace("/models", str(tmp_path))
    results = second_release.sweep(which, tmp_path, shutil.copy(second_release.FIXTURES / "store.sqlite", "s.db"))
    folder = results.export(tmp_path / "out", setting=results.best, handler="full")
    now, then = json.loads((folder / "handler_config.json").read_text()), json.loads(saved)
    record = read_record(folder)
    assert (record["model"], now.get("original")) == (then["model"], then.get("original"))
    assert in_full(now["profile"]) == in_full(then["profile"] | {"shorten": None, "reply": {}})
    assert record["evidence"].keys() >= then["evidence"].keys()
    assert record["evidence"]["verdict"].keys() >= then["evidence"]["verdict"].keys()
    assert list(map(served(folder), second_release.REQUESTS)) == SECOND["replies"][which]
    for config in (json.dumps(now), saved):
        (folder / "handler_config.json").write_text(config)
        assert why_evidence_is_stale(folder) is None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("which", third_release.SWEEPS)
def test_the_third_releases_store_opens_whole_resumes_and_exports(which, tmp_path):
    store = shutil.copy(third_release.FIXTURES / "store.sqlite", "s.db")
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as db:
        db.execute("UPDATE runs SET record = replace(record, '/models', ?)", [str(tmp_path)])
    opened = gk.Results.open(store, which)
    assert facts(third_release.summary(opened)) == facts(THIRD[which])
    assert not [note for note in opened.rescore(released.length).notes if "number_match" in note]

    last = len(opened.table) - 1
    with pytest.raises(ValueError, match="needs the configs and the tokenizer of its model"):
        opened.export("out", setting=last, with_examples=True)  # its model's folder is made below
    resumed = third_release.sweep(which, tmp_path, store)
    assert (resumed.work["tree"], resumed.work["generate"]) == (0, 0) and resumed.work["reused"] > 15
    assert data(third_release.summary(resumed)) == data(THIRD[which])
    folder = opened.export("out", setting=last, with_examples=True)
    assert list(map(served(folder), third_release.REQUESTS)) == THIRD[f"{which} full"]


@pytest.mark.parametrize(("which", "handler"), third_release.EXPORTS)
def test_the_third_releases_configs_load_and_serve(which, handler, tmp_path):
    model = shutil.copytree(released.FIXTURES / "model", tmp_path / "model")
    saved = (third_release.FIXTURES / f"{which}_{handler}_config.json").read_text()
    Path("out").mkdir()
    Path("out/handler_config.json").write_text(saved.replace("/models", str(tmp_path)))
    Path("out/handler.py").touch()
    expected = THIRD[f"{which} {handler}"]
    loaded = gk.load(model, "out")
    assert list(map(handler_of(loaded), third_release.REQUESTS)) == expected
    assert loaded.profile.shorten == {"plain": None, "full": "end"}[handler]  # as each served a long input
    assert why_evidence_is_stale("out") is None
    assert read_record(Path("out"))["evidence"]["setting"] == json.loads(saved)["evidence"]["setting"]
    assert list(map(served(exported(loaded, "again")), third_release.REQUESTS)) == expected


def test_the_second_releases_run_exports_for_its_target():
    store = shutil.copy(second_release.FIXTURES / "store.sqlite", "s.db")
    folder = gk.Results.open(store, "target").export("out", setting={"temperature": 0.8})
    assert "--temp 0.8" in (folder / "serve.sh").read_text()


@pytest.mark.parametrize("which", fourth_release.RUNS)
def test_the_fourth_releases_store_opens_whole_and_resumes(which, tmp_path):
    store = shutil.copy(fourth_release.FIXTURES / "store.sqlite", "s.db")
    opened = gk.Results.open(store, which)
    found = data(fourth_release.summary(opened) | {"best": opened.best})
    assert found | {"notes": len(found["notes"])} == data(FOURTH[which]) | {"notes": len(FOURTH[which]["notes"])}
    assert (opened.table["cost"] > opened.table["prompt_tokens"]).all()
    resumed = fourth_release.run(which, tmp_path, store)
    assert resumed.work["reused"] > 30
    assert which != "nearest shots" or resumed.work["tree"] == 0  # the others now try, or choose, other settings


def test_the_fourth_releases_tune_keeps_its_floor_and_exports(tmp_path):
    store = shutil.copy(fourth_release.FIXTURES / "store.sqlite", "s.db")
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as db:
        db.execute("UPDATE runs SET record = replace(record, '/models', ?)", [str(tmp_path)])
    shutil.copytree(released.FIXTURES / "model", tmp_path / "model")
    opened = gk.Results.open(store, "tune")
    assert (opened.verdict.outcome, opened.verdict.floor) == ("unclear", FOURTH["floor"])
    folder = opened.export("out", setting=opened.best)
    assert list(map(served(folder), fourth_release.REQUESTS)) == FOURTH["replies"]


def test_a_stored_bound_on_the_cost_still_means_the_decoded_tokens():
    store = shutil.copy(fourth_release.FIXTURES / "store.sqlite", "s.db")
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as db:
        db.execute("""UPDATE runs SET record = json_set(record, '$.options.require', json('{"cost": "<= 3"}'))""")
    table = gk.Results.open(store, "nearest shots").table
    assert table["meets"].tolist() == (table["decoded_tokens"] <= 3).tolist()
    assert table["meets"].any()
