"""Where a reply ends: stop strings beside reasoning, and the token that ends a turn."""

import pytest
import tiny
from handling import handler

import grugkit as gk
from grugkit.backends.own_handler.endpoint import Endpoint

TAGS = ["<think>", "</think>"]
ROWS = [{"input": f"question {n * 37}"} for n in range(6)]


def sweep(model, space=(), rows=ROWS[:1], **options):
    return gk.sweep(model, rows, space or [], metric=tiny.letters, holdout=0, progress=False, **options)


def writing(text, **profile):
    pair = tiny.scripted(tiny.model(), tiny.tokenizer(), text)
    return gk.load(pair, gk.Profile(defaults={"max_new_tokens": 60}, **profile))


@pytest.mark.parametrize(
    ("kept", "rest", "profile"),
    [
        ("<think>a\nb</think>four\n", "five", {"stop": ["\n"]}),
        ("<think>a</think>\n\nfour\n", "five", {"stop": ["\n"]}),
        ("\n<think>Q: a</think> four Q:", " five", {"stop": ["Q:", "\n"]}),
        ("a。b</think>four。", "five", {"stop": ["。"], "chat": False, "template": "{input}<think>\n"}),
        ("four\n", "five", {"stop": ["\n"]}),
    ],
)
def test_a_stop_string_ends_only_the_answer(kept, rest, profile):
    model = writing(kept + rest, think_tags=TAGS, **profile)
    row = sweep(model, engine="generate").outputs.iloc[0]
    assert (row["output"], row["finish_reason"], row["new_tokens"]) == ("four", "stop", len(kept.encode()))
    assert model.generate("Hi") == "four"


@pytest.mark.parametrize(
    ("text", "tags", "is_named"),
    [("<think>3</think>4", (), True), ("<think>3", (), True), ("<think>3</think>4", TAGS, False), ("4", (), False)],
)
def test_reasoning_that_the_profile_does_not_know_of_is_named(text, tags, is_named, recwarn):
    notes = sweep(writing(text, think_tags=tags), engine="generate").notes
    assert any("think_tags=['<think>', '</think>']" in note for note in notes) == is_named


def random_reasoner(folder, **changes):
    """Its tags and stop strings are letters, so that a random model writes all of them, in any order."""
    reply = {"generated_text": "text", "answer": "answer"}
    profile = {"think_tags": [":", "b"], "stop": ["C", "Y", "{", "\\", "{Y"], "chat": False, "template": "{input}:"}
    return gk.load(folder, gk.Profile(defaults={"max_new_tokens": 40}, reply=reply, **profile | changes), device="cpu")


def test_the_tree_generate_and_both_handlers_end_an_answer_alike(llama):
    model = random_reasoner(llama)
    space = [{"num_beams": [3]}, {"temperature": [1.5]}]
    on_tree, alone = (sweep(model, space, ROWS, engine=engine, store=None) for engine in ("tree", "generate"))
    assert on_tree.outputs.equals(alone.outputs) and on_tree.work["tree"] == 18
    assert (on_tree.outputs["finish_reason"] == "stop").sum() >= 3
    for number in (0, 1):
        expected = on_tree.outputs.query(f"setting == {number}")["output"].tolist()
        full, plain = (
            Endpoint(on_tree.export(kind, setting=number, handler=kind).resolve() / "handler.py")
            for kind in ("full", "plain")
        )
        replies = [full({"inputs": row["input"]}) for row in ROWS]
        assert [reply[0]["answer"] for reply in replies] == expected
        assert [plain({"inputs": row["input"]}) for row in ROWS] == replies


@pytest.mark.filterwarnings("ignore:.*are empty")
def test_stored_generations_that_stopped_in_their_reasoning_are_made_again(llama):
    rows = [{"input": f"question {n}"} for n in range(40)]
    # Without tags, a stop string ends any text, as it did in the releases that wrote such stores.
    before = sweep(random_reasoner(llama, think_tags=[], stop=["E", "?"]), rows=rows).outputs
    model = random_reasoner(llama, stop=["E", "?"])
    has_no_answer = (before["finish_reason"] != "length") & ~before["output"].str.contains(r"b\s*\S")
    resumed = sweep(model, rows=rows)
    assert resumed.outputs.equals(sweep(model, rows=rows, store=None).outputs)
    assert 0 < has_no_answer.sum() == resumed.work["tree"] < len(rows) - 5


@pytest.mark.parametrize(("text", "stop"), [("\nfour", "\n"), ("### four", "#")])
def test_a_stop_string_that_empties_the_outputs_is_named(text, stop):
    with pytest.warns(UserWarning, match="are empty. A stop string of .* before its first word"):
        sweep(writing(text, stop=[stop]), engine="generate")


@pytest.mark.parametrize(("marker", "token"), [("<|end|>", tiny.END), ("\n<|system|>", 5)])
def test_an_end_of_turn_that_is_no_eos_is_warned_of_and_the_remedy_works(marker, token, tmp_path):
    chat = tiny.CHAT.replace("{{ m.content }}<|end|>", "{{ m.content }}" + marker)
    model = gk.load(tiny.save(tmp_path / "m", chat=chat, generation={"eos_token_id": tiny.EOS, "max_new_tokens": 3}))
    with pytest.warns(UserWarning, match=rf"ends a turn with .*eos_token_id=\[2, {token}\]"):
        sweep(model)
    for change in ({"eos_token_id": [2, token]}, {"chat": False}):
        assert "ends a turn" not in str(sweep(model.with_profile(model.profile.replace(**change))).notes)


@pytest.mark.parametrize(
    ("stop", "written", "fields"),
    [
        ("<|user|>user", "calm<|user|>user more", {}),
        ("\n<|user|>", "calm\n<|user|>more", {}),
        ("x<|user|>y", "calmx<|user|>y more", {}),
        ("<|user|><|system|>a", "calm<|user|><|system|>a more", {}),
        ("<|user|>user", "ca<|user|>lm<|user|>user more", {}),
        ("<|user|>user", "[a<|user|>user]calm<|user|>user more", {"think_tags": ["[", "]"]}),
    ],
)
def test_a_stop_string_that_mixes_special_tokens_and_text_is_cut_whole(stop, written, fields):
    built, words = tiny.scripted(tiny.model(), tiny.tokenizer(), written)
    profile = gk.Profile(stop=[stop], defaults={"max_new_tokens": 40}, reply={"a": "answer"}, **fields)
    assert handler(built, words, profile)({"inputs": "Hi"}) == [{"a": "calm"}]
