"""An export removes no file that the model needs, or that the user wrote."""

import json
from pathlib import Path

import pytest
import tiny
from conftest import serve_elsewhere

import grugkit as gk

PROFILE = gk.Profile(defaults={"max_new_tokens": 8})


def sweep(source, examples, profile=PROFILE):
    return gk.sweep(gk.load(source, profile), examples[:4], [{}], metric=tiny.letters, holdout=0, progress=False)


def assert_serves(folder, results, examples):
    (replies,) = serve_elsewhere({folder: [{"inputs": example["input"]} for example in examples[:4]]})["replies"]
    assert [reply[0]["generated_text"] for reply in replies] == results.outputs["output"].tolist()


def test_a_saved_model_keeps_its_chat_template_when_it_is_tuned_again(examples):
    sweep((tiny.model(), tiny.tokenizer()), examples).export("ep")
    results = sweep("ep", examples)
    results.export("ep")
    assert Path("ep/chat_template.jinja").read_text() == tiny.CHAT
    assert_serves("ep", results, examples)


def test_a_saved_model_does_not_inherit_the_template_of_the_one_it_replaces(examples):
    sweep((tiny.model(), tiny.tokenizer()), examples).export("ep")
    results = sweep((tiny.model(seed=1), tiny.tokenizer(chat=None)), examples)
    assert_serves(results.export("ep"), results, examples)


@pytest.mark.parametrize("template", [tiny.CHAT, "Other: {{ messages[-1].content }}"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_servers_template_leaves_the_models_own_alone(examples, template, overwrite):
    folder = tiny.save(Path("m"))
    results = sweep(folder, examples, PROFILE.replace(chat_template=template))
    results.export(folder, target="llama.cpp", overwrite=overwrite)
    assert "server_chat_template.jinja" in (folder / "serve.sh").read_text()
    assert (folder / "server_chat_template.jinja").read_text() == template
    results.export(folder, overwrite=overwrite)
    assert (folder / "chat_template.jinja").read_text() == tiny.CHAT
    assert not (folder / "serve.sh").exists() and not (folder / "server_chat_template.jinja").exists()


def test_a_users_file_stays_theirs_when_an_export_would_write_the_same(examples, llama):
    Path("out").mkdir()
    Path("out/chat_template.jinja").write_text(tiny.CHAT)
    results = sweep(llama, examples, PROFILE.replace(chat_template=tiny.CHAT))
    results.export("out", target="llama.cpp")
    results.export("out")
    assert Path("out/chat_template.jinja").read_text() == tiny.CHAT
    assert "chat_template.jinja" not in json.loads(Path("out/handler_config.json").read_text())["files"]
