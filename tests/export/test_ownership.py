"""An export removes no file that the model needs, or that the user wrote."""

import json
import random
import shutil
from pathlib import Path

import pytest
import tiny
from conftest import serve_elsewhere, sized
from handlers import HANDLERS, HEAD

import grugkit as gk
from grugkit.backends.own_handler.endpoint import Endpoint
from grugkit.cli import main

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
    assert "chat_template.jinja" not in json.loads(Path("out/tuning.json").read_text())["files"]


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def assert_refused(results, folder, cause, **options):
    before = contents(folder)
    with pytest.raises(FileExistsError, match=cause):
        results.export(folder, **options)
    assert contents(folder) == before


def test_an_export_says_whose_it_replaced(examples, llama, capsys):
    for source in (llama, llama):
        sweep(source, examples).export("out", handler="plain")
    assert "replaced" not in capsys.readouterr().err
    sweep(tiny.save(Path("other"), seed=1), examples).export("out")
    assert f"replaced an export of another model, {llama.name}" in capsys.readouterr().err


def test_a_folder_that_holds_another_model_is_refused(examples, llama):
    results = sweep(llama, examples)
    for overwrite in (False, True):
        assert_refused(results, tiny.save(Path("weights"), seed=1), "its weights differ", overwrite=overwrite)
    assert_refused(results, tiny.save(Path("chat"), chat="{{ messages[0].content }}"), "chat template differs")
    (tiny.save(Path("kind"), "gpt2") / "model.safetensors").unlink()
    assert_refused(results, "kind", "another kind of model")
    bans = tiny.save(Path("bans"), generation={"suppress_tokens": list(range(8, 60))})
    assert_serves(results.export(bans), results, examples)  # the handler does not read that generation config
    sweep((tiny.model(seed=1), tiny.tokenizer()), examples).export("saved")
    assert_refused(results, "saved", "it would be deleted")
    assert_serves(results.export("saved", overwrite=True), results, examples)


def test_the_same_weights_saved_in_another_way_are_the_same_model(examples, llama):
    tiny.model().save_pretrained("shards", max_shard_size="40KB")
    tiny.tokenizer().save_pretrained("shards")
    results = sweep(llama, examples)
    assert_serves(results.export("shards"), results, examples)
    clone = shutil.copytree(llama, "clone")
    Path(clone, "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    assert (results.export(clone) / "handler.py").exists()


def test_a_handler_that_was_wrapped_in_place_stays_the_users(examples, llama):
    for folder, ending in (("mine", ""), ("other", "# another\n")):
        shutil.copytree(llama, folder)
        Path(folder, "handler.py").write_text(HEAD + HANDLERS["clean"] + ending)
    mine, other = (
        gk.sweep(gk.load_handler(name), examples[:2], [], metric="f1", holdout=0) for name in ("mine", "other")
    )
    mine.export("mine", setting=0)
    assert_refused(other, "mine", "original_handler.py", setting=0)


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda profile: profile.update(template="Say {input}"), "its prompt or its profile"),
        (lambda profile: profile["defaults"].update(num_beams=3), "num_beams is 3, and 1 was measured"),
    ],
)
def test_an_edited_config_is_the_users_and_its_evidence_is_said_to_be_stale(edit, said, examples, llama, capsys):
    results = sweep(llama, examples)
    file = results.export("out") / "handler_config.json"
    assert main(["check", "out"]) == 0 and "another setting" not in capsys.readouterr().out
    config = json.loads(file.read_text())
    edit(config["profile"])
    file.write_text(json.dumps(config))
    main(["check", "out"])
    out = capsys.readouterr().out
    assert "evidence is for another setting" in out and said in out
    for _ in range(2):
        results.export("out")
    assert [json.loads(copy.read_text()) for copy in Path("out").glob("*.edited-*")] == [config]


@pytest.mark.filterwarnings("error::UserWarning")
def test_one_servers_export_after_anothers(examples, llama):
    results = sweep(llama, examples)
    results.export("out", target="vllm")
    results.export("out", target="llama.cpp")
    assert sorted(contents("out")) == ["handler_config.json", "request.json", "serve.sh", "tuning.json"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(sized(4, 8)))
def test_after_any_exports_a_folder_serves_the_last_and_keeps_the_users_files(seed, examples, llama):
    rng, folder = random.Random(seed), Path("ep").resolve()
    if seed % 2:
        shutil.copytree(llama, folder)
    folder.mkdir(exist_ok=True)
    (folder / rng.choice(["README.md", "TUNING.md", "serve.sh"])).write_text("mine")
    users = contents(folder)
    other = tiny.save(Path("other"), seed=1, chat=None)
    profiles = [
        PROFILE,
        PROFILE.replace(chat_template="Other: {{ messages[-1].content }}"),
        PROFILE.replace(defaults={"max_new_tokens": 6, "repetition_penalty": 1.4, "suppress_tokens": [40, 50]}),
    ]
    served = None
    for _ in range(8):
        sources = [llama, other, (tiny.model(seed=2), tiny.tokenizer(rng.choice([None, tiny.CHAT])))]
        if (folder / "config.json").exists():
            sources += [folder, folder]
        results = sweep(rng.choice(sources), examples, rng.choice(profiles))
        options = rng.choice(
            [
                {},
                {"handler": "full"},
                {"generation_config": True},
                {"checks": 1},
                {"target": "vllm"},
                {"target": "llama.cpp"},
            ]
        )
        before = contents(folder)
        try:
            results.export(folder, **options)
            served = results
        except (FileExistsError, ValueError):
            assert contents(folder) == before
        assert contents(folder).items() >= users.items()
        if (folder / "handler.py").exists():
            handler = Endpoint(folder / "handler.py")
            replies = [handler({"inputs": example["input"]})[0]["generated_text"] for example in examples[:4]]
            assert replies == served.outputs["output"].tolist()
