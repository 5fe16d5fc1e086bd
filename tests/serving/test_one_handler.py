"""The sweep's code, the plain export and the full export are one handler, which replies as the last release's did."""

import json
import logging
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import draws
import pytest
from conftest import ROOT, serve_elsewhere, sized
from draws import draw_model, draw_request, outcome
from handling import exported, features_of, handler_of, served

import grugkit as gk
from grugkit.cli import main

SERVING = ROOT / "grugkit" / "serving"
RELEASE = "a21e62a"
SYSTEM = "You answer the questions of people who have come a long way to ask them. Be brief."


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return draws.save_models(tmp_path_factory.mktemp("models"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(sized(1, 2)))
def test_all_three_give_the_same_reply_or_the_same_refusal(seed, folders, caplog):
    caplog.set_level(logging.ERROR)
    rng = random.Random(seed)
    replies = refusals = lacking = 0
    for model in filter(None, (draw_model(rng, folders) for _ in range(sized(8, 12)))):
        plain, full = (served(exported(model, kind, draws.ROWS, handler=kind)) for kind in ("plain", "full"))
        own = handler_of(model)
        for request in [draw_request(rng) for _ in range(25)]:
            expected = outcome(own, request)
            assert outcome(full, request) == expected, (model.profile, request)
            got = outcome(plain, request)
            if got != expected:
                assert isinstance(got, str), (model.profile, request)
                assert isinstance(expected, str) or "this endpoint cannot serve" in got, (model.profile, request)
                lacking += 1
            replies += not isinstance(got, str)
            refusals += isinstance(expected, str)
    assert replies > 30
    assert refusals > 30
    assert 0 < lacking < replies


def is_mended(config, request):
    """Whether the release's reply had a fault: turn markers in a caller's text, or beams that chose by length."""
    has_beams = config["profile"]["defaults"]["num_beams"] > 1 or "num_beams" in request["parameters"]
    return request["inputs"] == "<bos>x" or (has_beams and "choices" in config["profile"]["defaults"])


@pytest.mark.filterwarnings("ignore")
def test_the_releases_exports_give_the_same_replies_and_are_replaced_whole(tmp_path, caplog, capsys):
    """GRUGKIT_RUNS sets the number of drawn profiles."""
    archive = subprocess.run(["git", "archive", RELEASE, "grugkit"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASE}")
    subprocess.run(["tar", "-x"], input=archive.stdout, check=True)
    count = os.environ.get("GRUGKIT_RUNS", sized("6", "16"))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT / "tests")])}
    subprocess.run([sys.executable, draws.__file__, tmp_path, count], env=environment, check=True, capture_output=True)
    models = [tmp_path / name for name in ("tools", "chat", "text", "t5")]
    draws.export_draws(models, tmp_path / "now", int(count))

    caplog.set_level(logging.ERROR)
    rng = random.Random(0)
    replies = 0
    for earlier in sorted(Path("earlier").iterdir()):
        config = json.loads((earlier / "handler_config.json").read_text())
        assert config["format_version"] == 1
        then, now = served(earlier), served(Path("now", earlier.name))
        for request in [draw_request(rng) for _ in range(sized(20, 30))]:
            if is_mended(config, request):
                continue
            expected, got = outcome(then, request), outcome(now, request)
            if isinstance(expected, str):
                assert isinstance(got, str), (config["profile"], request, expected)
            else:
                assert got == expected, (config["profile"], request)
                replies += 1
    assert replies > 8 * int(count)
    print(f"{replies} replies were the same.")

    assert main(["check", "earlier/3"]) == 0
    assert "another setting" not in capsys.readouterr().out
    model = gk.load(models[0], "earlier/3")
    exported(model, "earlier/3")
    assert contents("earlier/3").keys() == contents(exported(model, "fresh")).keys()


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_an_export_holds_the_packages_files_as_they_stand(model):
    full = contents(exported(model, "full", handler="full"))
    package = {name: data for name, data in contents(SERVING).items() if name.suffix == ".py" and name.stem[0] != "_"}
    assert {name: data for name, data in full.items() if name.suffix == ".py"} == package
    assert (exported(model, "plain") / "handler.py").read_bytes() == package[Path("handler.py")]


def test_a_bfloat16_chat_model_with_beams_needs_only_the_handler_and_a_short_config(llama):
    profile = gk.Profile(system="S", defaults={"num_beams": 3, "max_new_tokens": 6})
    model = gk.load(llama, profile, dtype="bfloat16")
    folder = exported(model)
    assert features_of(folder) == {"speedups", "batching"}
    assert len((folder / "handler_config.json").read_text().splitlines()) <= 32
    shutil.rmtree(folder / "handler_features")
    assert serve_elsewhere({folder: [{"inputs": "Hi"}]})["replies"] == [[[{"generated_text": model.generate("Hi")}]]]


def test_a_profile_that_takes_no_lists_exports_no_feature_and_leaves_none_behind(model):
    folder = exported(model, handler="full")
    serve_elsewhere({folder: [{"inputs": "Hi"}]})
    (folder / "handler_features" / "__pycache__").mkdir(exist_ok=True)
    exported(model.with_profile(model.profile.replace(limits={"batch": 1})))
    files = {"TUNING.md", "handler.py", "handler_config.json", "requirements.txt", "tuning.json"}
    assert {file.name for file in folder.iterdir()} == files


@pytest.mark.parametrize("module", ["speedups", "batching", "prefix_cache", "prompt_lookup"])
def test_a_module_that_only_saves_time_can_be_deleted(module, llama):
    model = gk.load(llama, gk.Profile(system=SYSTEM, defaults={"max_new_tokens": 6, "prompt_lookup_num_tokens": 3}))
    folder = exported(model)
    (folder / "handler_features" / f"{module}.py").unlink()
    serve = served(folder)
    texts = ["Hi", "a b a b"]
    assert serve({"inputs": texts}) == [{"generated_text": model.generate(text)} for text in texts]
    assert serve({"inputs": "Hi"}) == [{"generated_text": model.generate("Hi")}]


def test_two_exports_with_different_features_work_in_one_process(model):
    with_choices = served(exported(model.with_profile(model.profile.replace(choices=["x", "y"])), "choices"))
    penalised = model.with_profile(model.profile.replace(defaults={"max_new_tokens": 8, "presence_penalty": 2}))
    with_penalty = served(exported(penalised, "penalty"))
    assert with_choices({"inputs": "Hi"})[0]["generated_text"] in "xy"
    assert with_penalty({"inputs": "Hi"}) == [{"generated_text": penalised.generate("Hi")}]
    with pytest.raises(ValueError, match="cannot serve presence_penalty"):
        with_choices({"inputs": "Hi", "parameters": {"presence_penalty": 1}})


@pytest.mark.parametrize(
    "parameters",
    [{"presence_penalty": 1}, {"candidates": 2}, {"thinking_budget": 0}, {"max_length": 30}, {"eos_token_id": 0}],
)
def test_a_feature_that_was_left_out_is_refused_in_words_for_the_caller(parameters, model):
    reasoning = model.with_profile(model.profile.replace(think_tags=["<t>", "</t>"]))
    request = {"inputs": "Hi", "parameters": parameters}
    with pytest.raises(ValueError, match=f"this endpoint cannot serve {[*parameters][0]}") as refusal:
        served(exported(reasoning))(request)
    assert "export" not in str(refusal.value)
    assert served(exported(reasoning, "full", handler="full"))(request)
