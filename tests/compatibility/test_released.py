"""What was released keeps working: its names, its arguments, and the files that it wrote."""

import json
import shutil
from pathlib import Path

import pytest
import released
import tiny

import grugkit as gk
from grugkit.backends.local.joining import handler_source
from grugkit.backends.own_handler import endpoint
from grugkit.evidence.comparing import FEW_EXAMPLES

FIXTURES = Path(__file__).parent / "format_1"
NAMES = dict(map(json.loads, (released.FIXTURES / "names.jsonl").read_text().splitlines()))


def test_every_released_name_takes_its_released_arguments():
    for name, then in NAMES.items():
        if ":" in name:
            found = released.lookup(name)
            now = then and released.arguments(found)
            added = [argument for argument in now or () if argument not in then]
            assert then is None or [argument for argument in now if argument in then] == then, name
            for argument in added:  # it must be optional, and must not move the others
                assert argument[2] and (argument[1] == "KEYWORD_ONLY" or now.index(argument) >= len(then)), name


def test_every_released_flag_is_there_with_its_default():
    then = {name: value for name, value in NAMES.items() if ":" not in name}
    assert len(then) > 40 and released.flags().items() >= then.items()


@pytest.mark.parametrize("which", released.SWEEPS)
def test_a_released_store_opens_whole_and_its_sweep_resumes_without_generating(which, tmp_path):
    store = shutil.copy(released.FIXTURES / "store.sqlite", "s.db")
    expected = json.loads((released.FIXTURES / "results.json").read_text())[which]
    opened = released.summary(gk.Results.open(store, which))
    assert {**opened, "verdict": opened["verdict"].replace(f" {FEW_EXAMPLES}", "")} == expected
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
