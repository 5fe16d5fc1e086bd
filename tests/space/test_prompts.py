"""Prompt axes, from the space to the export."""

import json
from pathlib import Path

import pytest
import tiny
from conftest import serve_elsewhere

import grugkit as gk
from grugkit.cli import main
from grugkit.cli.spacefiles import parse_setting, parse_space

SHOTS = [{"input": "a", "reference": "A"}, {"input": "b", "reference": ["B", "unused"]}]
THINKING = tiny.CHAT + "{% if not enable_thinking | default(true) %}(no thought){% endif %}"


def sweep(model, examples, space, **options):
    return gk.sweep(model, examples, space, **{"metric": tiny.letters, "progress": False, "store": "s.db", **options})


def config(folder):
    return json.loads((Path(folder) / "handler_config.json").read_text())


@pytest.mark.parametrize(
    ("changes", "given", "prompt"),
    [
        (
            {"chat": False, "template": "Q: {input}\nA:", "system": "S"},
            "x",
            "S\n\nQ: a\nA: A\n\nQ: b\nA: B\n\nQ: x\nA:",
        ),
        ({"chat": False}, "x", "a\nA\n\nb\nB\n\nx"),
        (
            {"template": "Q {input}", "system": "S"},
            "x",
            "<bos><|system|>S<|end|><|user|>Q a<|end|><|assistant|>A<|end|><|user|>Q b<|end|><|assistant|>B<|end|>"
            "<|user|>Q x<|end|><|assistant|>",
        ),
        (
            {"shots": SHOTS[:1]},
            [{"role": "system", "content": "own"}, {"role": "user", "content": "x"}],
            "<bos><|system|>own<|end|><|user|>a<|end|><|assistant|>A<|end|><|user|>x<|end|><|assistant|>",
        ),
        ({"chat": False, "max_input_tokens": 10}, "xyz", "a\nA\n\nxyz"),
        ({"chat": False, "max_input_tokens": 4}, "xyzzy", "xyz"),
        (
            {"shots": [], "chat_template": THINKING, "chat_options": {"enable_thinking": False}},
            "x",
            "<bos><|user|>x<|end|><|assistant|>(no thought)",
        ),
    ],
)
def test_worked_examples_are_turns_or_text_and_the_first_to_go(model, changes, given, prompt):
    assert (
        model.with_profile(model.profile.replace(**{"shots": SHOTS, "shorten": "end", **changes})).prompt(given)
        == prompt
    )


def test_each_prompt_gives_what_transformers_gives_and_is_shown_by_name(model, llama, examples):
    space = {"template": {"plain": "{input}", "topical": "{topic}: {input}"}, "system": [None, "Be brief."]}
    results = sweep(model, examples[:8], {**space, "num_beams": [1, 2]}, holdout=0)
    assert set(results.table["template"]) == {"plain", "topical"} and len(results.table) == 8
    for row in results.outputs.query("id == 'e3'").itertuples():
        system = f"<|system|>{row.system}<|end|>" if isinstance(row.system, str) else ""
        prompt = f"<bos>{system}<|user|>{'t1: ' * (row.template == 'topical')}question 111<|end|><|assistant|>"
        assert row.output == tiny.text_of(llama, prompt, max_new_tokens=8, num_beams=row.num_beams)
    assert results.origins["template"] == "profile" and "shots" not in results.best
    assert results.setting({"template": "topical"})["template"] == "{topic}: {input}"
    labels = [label.get_text() for label in results.plot().axes[0].get_yticklabels()]
    assert len(set(labels)) == 8 and sum("template topical" in label for label in labels) == 4
    assert gk.Results.open("s.db").table.equals(results.table)
    assert model.generate("question 111", system="Be brief.") in set(results.outputs["output"])


def test_drawn_shots_come_from_the_tuning_side_and_are_never_scored(model, examples):
    sides = sweep(model, examples, [], group="topic").outputs.set_index("id")["split"]
    drawn = set()
    for seed in range(3):
        results = sweep(model, examples, {"shots": [0, 1, 3]}, group="topic", seed=seed)
        shots = config(results.export("out", setting={"shots": 3}, with_examples=True))["profile"]["shots"]
        rows = [row for shot in shots for row in examples if row["input"] == shot["input"]]
        assert len(rows) == 3 and all(sides[row["id"]] == "tuning" for row in rows)
        unscored = {row["id"] for row in examples if row["topic"] in {each["topic"] for each in rows}}
        assert set(sides.index) - set(results.outputs["id"]) == unscored
        assert all(shot.keys() == {"input", "reference"} for shot in shots)
        drawn.add(json.dumps(shots))
    assert len(drawn) == 3


def test_given_shots_and_an_exports_own_are_not_scored_either(model, llama, examples):
    results = sweep(model, examples, {"shots": {"none": 0, "mine": gk.read_examples(examples)[:2]}})
    assert set(results.table["shots"]) == {"none", "mine"} and not {"e0", "e1"} & set(results.outputs["id"])
    again = sweep(gk.load(llama, results.export("out", setting={"shots": "mine"})), examples, [])
    assert len(set(again.outputs["id"])) == 46 and again.work["tree"] < 20


def test_worked_examples_are_read_once_for_all_prompts(model, examples):
    shots = [{"input": "long " * 100, "reference": "yes"}]
    work = sweep(model, examples, [], baseline={"shots": shots, "max_new_tokens": 1}, holdout=0).work
    assert 500 < work["positions"] < 600 + 48 * 10


def test_the_export_serves_the_winning_prompt_and_a_keep_the_baselines(model, examples, capsys, pinned_transformers):
    model = model.with_profile(model.profile.replace(chat_template=THINKING))
    space = {"template": ["Say {input}"], "shots": [2], "chat_options": {"enable_thinking": False}}
    space |= {"presence_penalty": [1.5]}
    outputs = sweep(model, examples, space, holdout=0).outputs.query("setting == 1").set_index("id")["output"]
    results = sweep(model, examples, space, metric=lambda text, row: text == outputs.get(row["id"]), holdout=0)
    results.export("won", checks=2, with_examples=True)
    assert "holds 2 few-shot examples of yours" in capsys.readouterr().err and main(["check", "won"]) == 0
    asked = [row for row in examples if row["id"] in outputs][:5]
    for version in (None, pinned_transformers):
        (replies,) = serve_elsewhere({"won": [{"inputs": row["input"]} for row in asked]}, version)["replies"]
        assert [reply[0]["generated_text"] for reply in replies] == [outputs[row["id"]] for row in asked]
    assert Path("won/requirements.txt").read_text().startswith("transformers>=4.51.3")

    sides = sweep(model, examples, space)
    sides.confirm(1)
    its = sides.outputs.query("setting == 1").set_index("id")

    def only_in_tuning(text, row):
        return (text == its["output"][row["id"]]) == (its["split"][row["id"]] == "tuning")

    lucky = sweep(model, examples, space, metric=only_in_tuning)
    assert lucky.best["shots"] == 2 and lucky.verdict.outcome == "keep" and lucky.verdict.worse
    kept = config(gk.Results.open("s.db").export("kept"))
    assert not {"template", "shots", "chat_options"} & kept["profile"].keys()
    assert "question" not in json.dumps(kept)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"template": ["{input}", "{titel}: {input}"]}, r"names \{titel\}.*topic"),
        ({"template": ["no field"]}, "where the input goes"),
        ({"templates": ["{input}"]}, "did you mean 'template'"),
        ({"shots": [0, 40]}, "shots=40 takes few-shot examples from the tuning split"),
        ({"shots": [-1]}, "a number of few-shot examples"),
        ({"shots": [[{"input": "a"}]]}, "has no reference"),
        ({"system": [3]}, "system must be str or None"),
        ({"chat_options": {"enable_thinking": [True, False]}}, "list a dict for each"),
        ({"chat_options": {"tokenize": True}}, "cannot set 'tokenize'"),
        ([{"system": {"a": "one"}}, {"system": {"a": "two"}}], "two values of system 'a'"),
    ],
)
def test_a_bad_prompt_axis_is_refused_before_the_model_runs(model, examples, space, message):
    model.model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(ValueError, match=message):
        sweep(model, examples, space)


def test_an_axis_without_effect_is_named(model):
    talk = [{"messages": [{"role": "system", "content": "own"}, {"role": "user", "content": "x"}]}]
    with pytest.warns(UserWarning, match="No chat template reads 'think'"):
        sweep(model, talk, {"chat_options": [{"think": False}]}, holdout=0)
    with pytest.warns(UserWarning, match="system axis has no effect on 1 conversation"):
        sweep(model, talk, {"system": ["a"]}, holdout=0)


@pytest.mark.parametrize(
    ("text", "grid"),
    [
        ("""template="a, n=1 {input}",'b\\n{input}' shots=0,3""", {"template": ["a, n=1 {input}", "b\n{input}"]}),
        ("template=It's {input}\\nA: shots=0,3", {"template": ["It's {input}\nA:"]}),
        ("template={input} shots=0,3", {"template": ["{input}"]}),
        ("""system={low: "1..2", high: 'b'} shots=0,3""", {"system": {"low": "1..2", "high": "b"}}),
        ("""system=["a", null] shots=0,3""", {"system": ["a", None]}),
        ("chat_options={enable_thinking: false} shots=0,3", {"chat_options": {"enable_thinking": False}}),
    ],
)
def test_prompt_axes_on_the_command_line(text, grid):
    assert parse_space(text) == [{**grid, "shots": ["0", "3"]}]


def test_prompt_axes_in_files_and_through_the_command(llama, examples):
    Path("s.yaml").write_text("template:\n  code: |\n    x = {input}\n  plain: '{input}'\nshots: [0, 1]\n")
    Path("s.toml").write_text('shots = [0, 1]\n[template]\ncode = "x = {input}\\n"\nplain = "{input}"\n')
    assert parse_space("s.yaml") == parse_space("s.toml")
    assert parse_setting('{"shots": [{"input": "a", "reference": "A"}]}') == {"shots": SHOTS[:1]}
    with pytest.raises(ValueError, match="put each in quotes"):
        parse_space("template=Well, {input}")
    Path("d.json").write_text(json.dumps(examples[:9]))
    arguments = ["--space", "s.yaml", "--baseline", "max_new_tokens=3", "--require", "cost<=9", "--out", "o"]
    assert main(["sweep", str(llama), "d.json", *arguments]) == 0
    table = gk.Results.open("o/store.sqlite").table
    assert set(zip(table["template"], table["shots"], strict=True)) == {
        (t, n) for t in ("code", "plain") for n in (0, 1)
    }


@pytest.mark.parametrize(
    ("template", "answer", "shown"),
    [
        ("Q: {input}\nA:", " 7", "Q: a\nA: 7"),
        ("Q: {input}\nA:", "7", "Q: a\nA: 7"),
        ("Q: {input}\nA: ", " 7", "Q: a\nA: 7"),
        ("Q: {input}\nA:", "\n7", "Q: a\nA:\n7"),
        ("{input} is", " 7", "a is 7"),
        ("{input}:\n", "  return 7", "a:\n  return 7"),
    ],
)
def test_a_shots_answer_follows_after_one_gap(model, template, answer, shown):
    profile = gk.Profile(template=template, chat=False, shots=[{"input": "a", "reference": answer}])
    assert model.with_profile(profile).prompt("b").startswith(f"{shown}\n\n")
