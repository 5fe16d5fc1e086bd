import copy
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
import transformers
from conftest import serve_elsewhere
from handlers import HANDLERS, HEAD

import grugkit as gk
from grugkit import cli
from grugkit.backends.own_handler import endpoint

CRASHES = {"crash_on_null", "crash_on_string"}
# No request reaches their settings.
WRITTEN_IN = [
    "fixed",
    "kept_reference",
    "bare_pipeline",
    "config_in_pipeline",
    "models_config",
    "by_input",
    "two_shapes",
]
PLANTED = {
    **dict.fromkeys(HANDLERS, set()),
    "literals": {"doubled_bos", "lost_tail", *CRASHES},
    "dict": {"echoed_prompt", "discarded_defaults", "false_as_true", *CRASHES},
    "config": {"inactive_temperature", "leaking_parameters"},
    "pipeline": {"echoed_prompt", "version_dependent_defaults"},
    **dict.fromkeys(WRITTEN_IN, {"ignores_parameters"}),
    "kept_reference": set(),
    "bare_pipeline": {"ignores_parameters", "version_dependent_defaults"},
    "careless": {"doubled_bos", "lost_tail", "dropped_turns", "ignored_seed", "runs_past_the_end"},
    "endless": {"no_eos"},
}
USUAL = [{"num_beams": [1, 3], "repetition_penalty": [1.6]}, {"temperature": [1.2], "max_new_tokens": [5]}]
SPACES = {
    "literals": [{"temperature": [0, 1.2], "repetition_penalty": [1.6], "max_new_tokens": [5]}],
    "streamer": [{"repetition_penalty": [1.6]}, {"temperature": [1.2]}],
    "own_loop": [{"max_new_tokens": [2, 3]}],
}
OFF_THE_TREE = {
    "streamer": "streamer",
    "two_calls": "several times",
    "retry": "depend on what it wrote",
    "own_loop": "no call of generate",
}
BODIES = {
    "config": lambda text: {"messages": [{"role": "user", "content": text}]},
    "seq2seq": lambda text: {"text": text},
}
FIELDS = {
    "literals": lambda reply: reply["choices"][0]["text"],
    "dict": lambda reply: reply,
    "config": lambda reply: reply["answer"],
    "chat_pipeline": lambda reply: reply[0]["generated_text"][-1]["content"],
    "seq2seq": lambda reply: reply[0]["summary_text"],
    "top_level": lambda reply: reply["response"],
}


def write(name, source=None):
    folder = tiny.save(Path(name).resolve(), "t5" if name == "seq2seq" else "llama")
    config = folder / "tokenizer_config.json"  # as transformers 4 saves it, so that both versions load it
    old = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    config.write_text(json.dumps(json.loads(config.read_text()) | old))
    (folder / "handler.py").write_bytes((HEAD + (source or HANDLERS[name])).replace("\n", "\r\n").encode())
    return folder


def load(folder):
    return endpoint.Endpoint(endpoint.handler_file(folder))


def ask(name, handler, text, setting=None, seed=None):
    """The handler called directly, in the way that its own clients would."""
    parameters = dict(setting or {})
    if name == "literals" and setting:
        parameters = {"temperature": 0, **parameters, "max_tokens": parameters["max_new_tokens"]}
    body = {"inputs": BODIES.get(name, str)(text)}
    if parameters:
        body |= parameters if name == "top_level" else {"parameters": parameters}
    torch.manual_seed(seed or 0)
    return FIELDS.get(name, lambda reply: reply[0]["generated_text"])(handler(body))


def sweep(model, examples, space, **options):
    return gk.sweep(model, examples[:4], space, **{"metric": tiny.letters, "holdout": 0, "progress": False, **options})


@pytest.mark.parametrize("name", HANDLERS)
def test_each_planted_fault_is_found_and_no_other(name):
    report = gk.audit(write(name))
    assert {finding.kind for finding in report.findings} == PLANTED[name], report
    assert all(finding.evidence and finding.fix for finding in report.findings)


def test_defaults_wherever_they_sit_and_ignored_parameters():
    literals, piped, fixed = (gk.audit(write(name)) for name in ("literals", "pipeline", "fixed"))
    assert (
        literals.defaults.items() >= {"do_sample": True, "temperature": 0.7, "top_k": 50, "max_new_tokens": 8}.items()
    )
    assert {"top_p", "num_beams", "do_sample"} <= set(literals.ignored) and "max_new_tokens" not in literals.ignored
    assert piped.defaults.items() >= {"do_sample": True, "temperature": 0.7, "max_new_tokens": 8}.items()
    assert fixed.defaults["max_new_tokens"] == 20 and len(fixed.ignored) == 12
    assert gk.audit(write("config")).defaults["num_beams"] == 2
    assert gk.audit(write("own_loop")).defaults == {"max_new_tokens": 5}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in HANDLERS if name not in WRITTEN_IN])
def test_a_sweep_equals_calling_the_handler_and_the_export_serves_the_winner(name, examples):
    folder, inputs = write(name), {example["id"]: example["input"] for example in examples}
    results = sweep(gk.load_handler(folder), examples, SPACES.get(name, USUAL))
    rows, direct = results.outputs.to_dict("records"), load(folder)
    for row in rows:
        handler = load(folder) if name == "config" else direct  # that one keeps what a request set
        setting = results.setting(row["setting"]) if row["setting"] else None
        assert row["output"] == ask(name, handler, inputs[row["id"]], setting, row["seed"]), row
    if name in OFF_THE_TREE:
        assert results.work["generate"] and OFF_THE_TREE[name] in results.notes[-1]
    else:
        assert (results.work["tree"], results.work["generate"]) == (len(rows), 0)
    for number in results.table["setting"]:
        exported = load(results.export("out", setting=number))
        for row in (row for row in rows if row["setting"] == number):
            assert ask(name, exported, inputs[row["id"]], seed=row["seed"]) == row["output"]
    assert Path("out/original_handler.py").read_bytes() == (folder / "handler.py").read_bytes()


def test_a_requests_own_values_win(examples):
    folder = write("clean")
    results, original = sweep(gk.load_handler(folder), examples, USUAL), load(folder)
    tuned = {"num_beams": 3, "repetition_penalty": 1.6}
    exported = load(results.export("out", setting=tuned))
    for asked, meant in [
        ({"max_new_tokens": 3, "num_beams": None}, {**tuned, "max_new_tokens": 3}),
        ({"num_beams": "2"}, {**tuned, "num_beams": 2}),
        ({"do_sample": True, "temperature": 2}, {"do_sample": True, "temperature": 2, "repetition_penalty": 1.6}),
    ]:
        assert ask("clean", exported, "Hi", asked, 1) == ask("clean", original, "Hi", meant, 1)


def test_an_export_in_place_can_be_moved_and_tuned_again(examples, tmp_path):
    folder = write(
        "clean", "from helper import SUFFIX\n" + HANDLERS["clean"].replace('data["inputs"]', 'data["inputs"] + SUFFIX')
    )
    (folder / "helper.py").write_text("SUFFIX = '!'")
    source = (folder / "handler.py").read_bytes()
    first = sweep(gk.load_handler(folder), examples, USUAL)
    first.export(folder, setting=2, checks=2)
    assert gk.audit(folder).findings == [] and cli.main(["check", str(folder)]) == 0
    second = sweep(gk.load_handler(folder), examples, {"max_new_tokens": [4]})
    assert second.baseline == first.setting(2)
    gk.Results.open().export(folder, setting=1)
    moved = Path(shutil.move(folder, tmp_path / "moved"))
    assert (moved / "original_handler.py").read_bytes() == source
    expected = [{"generated_text": second.outputs.query("setting == 1")["output"].iloc[0]}]
    assert serve_elsewhere({moved: [{"inputs": examples[0]["input"]}]})["replies"] == [[expected]]


@pytest.mark.parametrize("name", [None, "mongolian", "safety"])
def test_grugkits_own_handler_gets_no_findings(name, llama, examples):
    results = sweep(gk.load(llama, name), examples, [], baseline={"max_new_tokens": 4})
    kinds = [finding.kind for finding in gk.audit(results.export("out")).findings]
    assert kinds == ["runs_past_the_end"] * (name == "safety")  # it stops at the tokenizer's EOS, and not this model's


@pytest.mark.parametrize(
    ("name", "space", "message"),
    [
        ("own_loop", None, "nothing to sweep"),
        ("clean", {"system": ["a"]}, "prompts come from its handler.py"),
        ("clean", {"bad_words_ids": [[-1]]}, "the handler fails under"),
        ("own_loop", {"temperature": [0.5, 1]}, "ignores temperature"),
    ],
)
def test_sweeping_what_the_handler_ignores_is_an_error(name, space, message, examples):
    with pytest.raises(ValueError, match=message):
        sweep(gk.load_handler(write(name)), examples, space)


def test_the_handler_is_left_as_it_was_found(examples):
    source = HANDLERS["config"].replace(
        "        return {", "        assert '74' not in str(data), 'boom'\n        return {"
    )
    model, generate = gk.load_handler(write("config", source)), transformers.GenerationMixin.generate
    before = (dict(vars(model.handler)), copy.deepcopy(model.handler.config), set(vars(model.handler.model)))
    with pytest.raises(RuntimeError, match="question 74.*boom"):
        sweep(model, examples, USUAL)
    assert (vars(model.handler), model.handler.config, set(vars(model.handler.model))) == before
    assert transformers.GenerationMixin.generate is generate


def test_an_unusual_form_and_field_can_be_named(examples):
    source = HANDLERS["clean"].replace('data["inputs"]', 'data["inputs"]["ask"] + data["inputs"]["about"]')
    folder = write(
        "odd",
        source.replace('[{"generated_text": self', '[{"one": (text := self').replace(
            ".strip()}]", '), "two": text.upper()}]'
        ),
    )
    form = {"inputs": {"ask": "{input}", "about": "{topic}"}}
    with pytest.raises(ValueError, match="form="):
        gk.load_handler(folder)
    with pytest.raises(ValueError, match="field= with one of: '0.one', '0.two'"):
        gk.load_handler(folder, form=form)
    model = gk.load_handler(folder, form=form, field="two")
    expected = load(folder)({"inputs": {"ask": "question 0", "about": "t0"}})[0]["two"]
    assert sweep(model, examples, []).outputs["output"][0] == model.generate(examples[0]) == expected
    assert model.prompt(examples[0]) == "<bos><|user|>question 0t0<|end|><|assistant|>"


def test_an_edited_handler_or_new_weights_reuse_nothing(examples):
    folder = write("clean")

    def reused():
        return sweep(gk.load_handler(folder), examples, []).work["reused"]

    assert (reused(), reused()) == (0, 4)
    (folder / "handler.py").write_text(HEAD + HANDLERS["clean"].replace(".strip()", ".lower()"))
    assert reused() == 0
    tiny.save(folder, seed=3)
    assert reused() == 0


def test_the_commands_take_a_handlers_folder(examples, capsys):
    Path("data.json").write_text(json.dumps(examples[:6]))
    assert cli.main(["audit", str(write("literals"))]) == 1 and "doubled BOS" in capsys.readouterr().out
    assert cli.main(["sweep", "literals", "data.json", "--out", "run", "--checks", "2", "--export", "best"]) == 0
    assert len(pd.read_csv("run/table.csv")) > 3 and cli.main(["check", "run/endpoint"]) == 0
