"""Finding the answer in a reply. The replies are model-written, and their scores follow the documented order."""

import json

import pandas as pd
import pytest
import tiny
from handling import served

import grugkit as gk

ANIMALS = ["a shrew", "a horse", "a whale", "a frog"]
DIGITS = ["1", "2", "3", "4"]


def one(prediction, reference, metric):
    return gk.score([prediction], [reference], metric).iloc[0, 0]


def choose(predictions, references, choices):
    rows = [{"input": "?", "reference": reference, "choices": choices} for reference in references]
    return gk.score(predictions, pd.DataFrame(rows), "choice_match")["choice_match"].tolist()


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("The answer is 42 apples over the 3 days.", "42"),
        ("So the final answer is **$42**, paid in 3 parts.", "42"),
        ("The answer to question 7 is about 42 (see step 3).", "42"),
        ("The answer is 40. No, wait. The answer is 42, as 3 were hidden.", "42"),
        ("The answer is 42. A common wrong answer is 40.", "42"),
        ("Answer: x = 42 after 3 steps", "42"),
        ("The answer is 6 boxes * 7 = 42 eggs in 3 days.", "42"),
        ("The answer is 42 = 6 * 7.", "42"),
        ("The answer is 42. Check: 42 / 6 = 7 is correct.", "42"),
        ("42 is the answer, for all 3 days.", "42"),
        ('{"answer": 42, "confidence": 0.9}', "42"),
        ("<answer>42</answer> in 3 steps", "42"),
        ("### Final Answer\n\\( 42 \\) for 3 days", "42"),
        ("Answer: Ann has 6 boxes of 7, which makes 42.", "42"),
        ("Answer:\n1. She has 6 boxes.\n2. That makes 42.", "42"),
        ("Die Antwort lautet 42 in 3 Tagen.", "42"),
        ("Ответ: 42 яблока за 3 дня.", "42"),
        ("答案是42个，共3天", "42"),
        ("The answer is 42 or 43.", None),
        ("The answer is 2^3, in 4 ways.", None),
        ("The answer is 1,5 after 3 days.", None),
        ("#### 42\n\nQuestion: Bo has 9 pairs of socks. How many socks?\nThe answer is 18\n#### 18", "42"),
        ("#### Step 1\n6 boxes\n#### 2. Multiply\nThat makes 42.", "42"),
        ("#### 18\nThe answer is 19, or rather \\boxed{42} in 3 days", "42"),
        ("答案是-8", "-8"),
        ("答えは-8です", "-8"),
        ("คำตอบคือ-8", "-8"),
        ("温度变成了－８度", "-8"),
        ("기온은-8도", "-8"),
        ("结果是负8", "-8"),
        ("pages 3-8", "8"),
        ("64 000", "64000"),
        ("64\u202f000", "64000"),
        ("Il reste 1\u00a0064\u00a0000 €", "1064000"),
        ("CHF 64'000", "64000"),
        ("₹1,00,000", "100000"),
        ("7 000", "7000"),
        ("in 2020 100 came", "100"),
        ("about 3/4", "0.75"),
        ("about 1/3", "1/3"),
        ("4.2 billion", "4200000000"),
        ("The answer is $4.2 Million, in 3 parts.", "4200000"),
        ("\\boxed{4.2 \\text{ million}}", "4200000"),
        ("It costs $5k, or rather $1.5M.", "1500000"),
        ("2 hundred thousand", "200000"),
        ("4.2 Milliarden", "4200000000"),
        ("答案是3万", "30000"),
        ("答案是5千克", "5"),
        ("It is 5 m", "5"),
        ("3万5000", None),
        ("2 million 500 thousand", None),
        *(
            (f"Die Antwort ist {text}.", None)
            for text in ["0,125", "-0,125", "0{,}125", "00,125", "1.234,567", "0'125"]
        ),
        *((text, None) for text in ["The answer is not 42.", "It can't be 42", "42 is wrong.", "答案不是42"]),
        ("It is not 40 but 42.", "42"),
        ("The answer is 42, not 40.", "42"),
    ],
)
def test_the_number_that_is_read(text, read):
    assert gk.Metric("number_match").answer(text, {}) == read
    assert one(text, read or "42", "number_match") == (read is not None)
    assert one(text, "12 000", "number_match") == 0


@pytest.mark.parametrize(
    ("text", "read"),
    [
        *((text, "C") for text in ["答案是C", "答えはCです", "정답은 C입니다", "คำตอบคือข้อ C", "A和B不对，故选C。"]),
        *((text, "C") for text in ["答えはＣです。Aは小さい。", "정답은 C입니다. 오답은 A입니다.", "我认为C最大"]),
        *(
            (text, "C")
            for text in ["Ответ: C, а не A", "La respuesta correcta es la C, no A", "Not B. The answer is c."]
        ),
        ("A is small and B is not. ANSWER: $C$", "C"),
        ("A is small and B is not. ANSWER: `C`", "C"),
        ("A is small and B is not. \\boxed{\\text{C: a whale}}", "C"),
        ("A is small and B is not. \\boxed{\\textbf{(C)}\\ 30}", "C"),
        ("A is small and B is not. **Answer:** \\(\\mathrm{C}\\)", "C"),
        ("Not A.\n#### C\nQuestion: and the smallest?\n#### A", "C"),
        ("The answer is C. The most tempting wrong option is A.", "C"),
        ("The best choice is (C), and the worst option is A.", "C"),
        ("The answer is C, A is too small.", "C"),
        ("The answer is C. If the answer is A, I am a frog.", "C"),
        ("A. Too small. B. Too old. C. Fits. So C is correct.", "C"),
        ("A) no\nB) no\nC) yes\nHence option C is the right answer. Neither A nor B is correct.", "C"),
        ("C. a whale\n\nQuestion: which is green?\nA. a frog\nB. a horse", "C"),
        ("A shrew is small, so the answer is a whale.", "C"),
        ("The answer is the whale, not B.", "C"),
        ("A. Too small. B. Too old. C. Fits.", None),
        ("The answer is A or C.", None),
        ("Answer: A, C", None),
        ("A, C", None),
        ("We get \\boxed{v = \\sqrt{2gh}}.\nAnswer: C", "C"),
        ("\\boxed{A = \\pi r^2}, so the answer is C.", "C"),
        ("\\boxed{C}, since \\boxed{E = mc^2}", "C"),
        ("\\boxed{x}\nAnswer: C", "C"),
        ("\\boxed{B_1 \\times 2}, which is C", "C"),
        ("The answer is $A = \\pi r^2$.", None),
        *((text, None) for text in ["The answer is not B.", "The answer isn't **B**.", "It cannot be option (B)."]),
        *(
            (text, None)
            for text in ["B is incorrect.", "I would not choose B", "答案不是B", "Die Antwort ist nicht B."]
        ),
        ("It is not B. The answer is C.", "C"),
    ],
)
def test_the_option_that_is_read(text, read):
    assert gk.Metric("choice_match").answer(text, {"choices": ANIMALS, "references": ["A"]}) == read
    assert choose([text] * 4, "ABCD", ANIMALS) == [letter == read for letter in "ABCD"]
    if "whale" not in text:
        assert one(text, "C", "choice_match") == (read == "C")


@pytest.mark.parametrize(
    ("text", "scores"),
    [
        ("So the answer is yes.", [1, 0]),
        ("Yes seems likely at first. Final answer: **No**", [0, 1]),
        ("No, it does not.", [0, 1]),
        ("No one knows.", [0, 0]),
        ("The answer is not clear.", [0, 0]),
    ],
)
def test_an_option_by_its_text(text, scores):
    assert choose([text] * 2, ["yes", "no"], ["yes", "no"]) == scores


def test_indices_are_decided_for_the_whole_column():
    assert choose(["B", "A"], [1, 0], ANIMALS) == [1, 1]
    assert choose(["A", "a frog", "4", "B"], ["1", "4", "4.0", "1"], ANIMALS) == [1, 1, 1, 0]  # 4 counts from 1
    assert choose(["A", "a horse", "2"], ["0", "1", "2"], json.dumps(ANIMALS)) == [1, 1, 1]
    assert choose(["A", "A", "B", "2"], [0, 1, 1, 1], DIGITS) == [1, 0, 1, 1]  # 0 is no option's text
    assert choose(["A", "D"], [1, 4], DIGITS) == [1, 1]  # 4 is no index
    with pytest.raises(ValueError, match="indices from 0 or indices from 1"):
        choose(["A", "A"], [1, 2], DIGITS)
    with pytest.raises(ValueError, match="all from 0 or all from 1"):
        choose(["A", "A"], [0, 4], ANIMALS)


@pytest.mark.parametrize("references", [[1, 2, 3], ["3", "1", "1"], [2.0, 2.0, 2.0]])
def test_indices_that_could_count_from_0_or_from_1_ask_which(references):
    rows = pd.DataFrame([{"input": "?", "reference": reference, "choices": ANIMALS} for reference in references])
    with pytest.raises(ValueError, match="indices from 0 or indices from 1.*first_index"):
        gk.score(["A"] * 3, rows, "choice_match")
    for first in (0, 1):
        letters = ["ABCD"[int(reference) - first] for reference in references]
        metric = gk.Metric("choice_match", options={"first_index": first})
        assert gk.score(letters, rows, metric)["choice_match"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("first", "choices", "listed"),
    [(0, ANIMALS, False), (1, ANIMALS, False), (0, json.dumps(ANIMALS), False), (0, ANIMALS, True), (1, ANIMALS, True)],
)
def test_shots_answer_with_letters_where_the_references_are_indices(first, choices, listed, model):
    rows = [{"question": f"q{n}", "choices": choices, "answer": first + n % 4} for n in range(12)]
    model = model.with_profile(model.profile.replace(template="{input} {choices} Answer with a letter:", chat=False))
    gk.sweep(model, rows, {"shots": [rows[:2] if listed else 2]}, metric="choice_match", holdout=0)
    folder = gk.Results.open().export("out", setting=1, with_examples=not listed)
    shots = json.loads((folder / "handler_config.json").read_text())["profile"]["shots"]
    assert len(shots) == 2 and all(shot["reference"] == "ABCD"[int(shot["input"][1:]) % 4] for shot in shots)
    measured = gk.Results.open().outputs.query("setting == 1").iloc[0]
    request = {"inputs": {"input": f"q{measured['id']}", "choices": choices}}
    assert served(folder)(request) == [{"generated_text": measured["output"]}]


@pytest.mark.parametrize(
    "choices",
    [
        {"label": DIGITS, "text": ANIMALS},
        [{"label": label, "text": text} for label, text in zip(DIGITS, ANIMALS, strict=True)],
        dict(zip(DIGITS, ANIMALS, strict=True)),
    ],
)
def test_options_with_labels_of_their_own(choices):
    texts = ["2", "Not 1. The answer is (2).", "a horse", "B", "1", "3"]
    assert choose(texts, ["2"] * 6, choices) == [1, 1, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("prediction", "reference", "metric", "value"),
    [
        ("A, C", "C", "exact_match", 0),
        ("A C", "C", "exact_match", 0),
        ("(A) Paris", "Paris", "exact_match", 0),
        ("A-list", "list", "exact_match", 0),
        ("a, c.", "A, C", "exact_match", 1),
        ("A cat", "cat", "exact_match", 1),
        ('"The Raven"', "raven", "exact_match", 1),
        ("A, C", "C", "f1", 2 / 3),
        ("It rained .<n>We left .", "It rained .\nWe left .", "rougeLsum", 1),
        ("we left<n>it rained", "it rained\nwe left", "rougeLsum", 1),
        ("It rained. <n> We left.", "It rained. We left.", "rouge2", 1),
    ],
)
def test_letters_and_markers_are_not_words(prediction, reference, metric, value):
    assert one(prediction, reference, metric) == pytest.approx(value)


@pytest.mark.parametrize("name", ["gsm8k", "svamp"])
def test_public_references_score_1_against_themselves(name, public_data):
    table = gk.read_examples(public_data / f"{name}.jsonl")
    texts = [[references[0] for references in table["references"]]]
    if "solution" in table:
        texts.append(table["solution"] + "\n#### " + texts[0])
    for predictions in texts:
        assert gk.score(predictions, table, "number_match")["number_match"].min() == 1


def sweep_of(text, metric="number_match", reference="42", **profile):
    model = gk.load(tiny.scripted(tiny.model(), tiny.tokenizer(), text), gk.Profile(defaults={"max_new_tokens": 40}))
    model = model.with_profile(model.profile.replace(**profile))
    rows = [{"input": "q", "reference": reference}]
    return gk.sweep(model, rows, {"max_new_tokens": [14]}, metric=metric, holdout=0, engine="generate")


def test_the_answer_is_shown_beside_the_score():
    results = sweep_of("The answer is 42 in 3 days")
    for outputs in (results.outputs, gk.Results.open().outputs):
        assert list(outputs.columns[-2:]) == ["number_match", "number_match_answer"]
        assert outputs["number_match_answer"].fillna("none").tolist() == ["42", "none"]
    card = results.browse().view.value
    assert "read as 42" in card and "no answer found" in card
    assert "found no answer in 1 of 2 outputs" in str(results.notes) and "raise max_new_tokens" in str(results.notes)


def test_outputs_without_an_answer_are_warned_of():
    with pytest.warns(UserWarning, match="choice_match found no answer in 2 of 2 outputs.*'Who knows'.*Ask in the"):
        sweep_of("Who knows", "choice_match", "B")
    assert "no answer" not in str(sweep_of("B", "choice_match", "B").notes)


@pytest.mark.parametrize(
    ("text", "profile", "cause"),
    [
        ("\n42", {"stop": ["\n"]}, r"stop string of \['\\n'\].*line break"),
        (" ###42", {"stop": ["###"]}, "stop string"),
        ("", {}, "ended or refused its reply at once"),
        ("<think>" + "hm " * 20, {"think_tags": ("<think>", "</think>")}, "reasoning never closed"),
    ],
)
def test_empty_outputs_are_warned_of_with_their_cause(text, profile, cause):
    with pytest.warns(UserWarning, match=f"2 of 2 outputs are empty.*{cause}"):
        sweep_of(text, **profile)


@pytest.mark.parametrize(
    ("text", "right"),
    [
        *((text, 1) for text in ["B", "b", "(B)", "B. Oslo", "**B**", "oslo", "A cat would say B", "\\boxed{B}"]),
        *((text, 1) for text in ["A is tempting, but the answer is B.", "Answer: (B)", "I think it is B"]),
        *((text, 0) for text in ["A", "A or B", "Bergen", "", "The answer is A, not B", "B-list stars"]),
    ],
)
def test_choice_match(text, right):
    table = gk.read_examples([{"input": "?", "choices": ["Bergen", "Oslo"], "reference": r} for r in ("B", "Oslo")])
    assert gk.score([text] * 2, table, "choice_match")["choice_match"].tolist() == [right] * 2
