"""Fields of JSON, and mathematics."""

import sys

import pytest

import grugkit as gk
from grugkit.cli.metrics import parse_metrics

ORDER = '{"item": "tea", "count": 2, "to": {"city": "Oslo", "zip": null}, "tags": [1, 2]}'


@pytest.mark.parametrize(
    ("output", "scores"),
    [
        (ORDER, [1, 1, 1, 1]),
        (f"Here it is:\n```json\n{ORDER}\n```", [1, 1, 1, 1]),
        ('{"count": 2.0, "more": 1, "to": {"city": "Oslo"}}', [2 / 5, 1, 1, 0]),
        ('{"item": "Tea", "count": "2", "to": "Oslo", "tags": [2, 1]}', [0, 0, 0, 0]),
        ('{"item": "tea", "count": 2', [0, 0, 0, 0]),
        ("[1, 2]", [0, 0, 0, 0]),
    ],
)
def test_json_fields(output, scores):
    metrics = ["json_fields", *(gk.Metric("json_fields", key=key) for key in ("count", "to.city", "to"))]
    assert gk.score([output], [ORDER], metrics).iloc[0].tolist() == pytest.approx(scores)


def test_a_field_that_only_some_references_have():
    scores = gk.score(["{}", "{}", '{"a": 1}', "no"], ['{"a": 1}', "{}", "{}", "{}"], gk.Metric("json_fields", key="a"))
    assert scores["a"].tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("output", "reference", "score"),
    [
        (r"So the answer is $\boxed{\frac{1}{\sqrt{2}}}$.", r"\frac{\sqrt2}{2}", 1),
        (r"\frac{1}{\sqrt{2}}", r"\frac{\sqrt2}{2}", 1),
        (r"\frac{1}{\sqrt{3}}", r"\frac{\sqrt2}{2}", 0),
        (r"The set is $\{3, 1, 2\}$", r"\{1,2,3\}", 1),
        (r"$[0, 1)$", "[0, 1)", 1),
        (r"$[0, 1]$", "[0, 1)", 0),
        ("(x+1)^2", "x^2 + 2x + 1", 1),
        ("She has 3 bags, so the answer is 0.5.", "1/2", 1),
        ("It is 18.", "Nine and nine.\n#### 18", 1),
        ("I do not know", "2", 0),
        ("", "2", 0),
        *((text, "3", 0) for text in ["3*sqrt(5)", "The answer is 3*sqrt(5).", "3√5", "3 pi", "3**2", "So it is 3^2"]),
        *((text, r"3\sqrt5", 1) for text in ["3*sqrt(5)", "The answer is 3*sqrt(2 + 3), surely.", "3√5", "sqrt(45)"]),
        *((text, "2", 0) for text in ["The answer is 2x", "2h", r"\boxed{2t}", "$2 + 0s + d$"]),
        ("p+3d", "p+3", 0),
        *((text, "1", 0) for text in ["xyz+1", "So we get $abc + 1$ here.", "It makes 3*sqrt(1) in the end"]),
        ("So we get $abc + 1$ here.", "1+cba", 1),
        (r"\boxed{2\,\mathrm{m}^2}", "2", 1),
        ("The answer is 2*pi.", r"2\pi", 1),
        ("2**(n+1)", "2^{n+1}", 1),
        ("2^10", "1024", 1),
        (r"$2+\frac{1}{\mathrm{e}}$", r"$2-\frac{1}{\mathrm{e}}$", 0),
        (r"$2+\frac{1}{\mathrm{e}}$", r"2+e^{-1}", 1),
        (r"$2\mathrm{e}$", "2", 0),
        (r"$3+4\mathrm{i}$", "7", 0),
        (r"$3+4\text{i}$", "4i+3", 1),
        (r"$\frac{1}{2} + \unknown{$", r"\frac12", 0),
        (r"\frac{1}{3^{40}}", r"\frac{1}{3^{41}}", 0),
        (r"\frac{1}{3^{40}}", r"9^{-20}", 1),
        (r"\frac{x}{3^{40}}", r"\frac{x}{3^{41}}", 0),
        (r"x = 2^{-70}", r"2^{-71}", 0),
        (r"(1, 2^{-70})", r"(1, 2^{-71})", 0),
        ("0.0000001", "0.0000002", 0),
        (r"6.6 \times 10^{-34}", r"1.6 \times 10^{-19}", 0),
        ("0.333333", "1/3", 1),
        (r"\sqrt{2}^2 - 2", "0", 1),
        *((text, "3", 0) for text in ["The answer is 3 3/4.", "3 3/4", "3¾", r"$3\frac{3}{4}$"]),
        *(
            (text, "15/4", 1)
            for text in ["The answer is 3 3/4.", "3 3/4", "3¾", r"$3\frac{3}{4}$", "She has 3 3/4 cups"]
        ),
        ("-3 3/4", "-3.75", 1),
        *((rf"\boxed{{12{gap}500}}", "12500", 1) for gap in [r"\,", r",\!", "{,}", " ", r"\ ", ",", "~"]),
        (r"\boxed{12\,500}", "512", 0),
        (r"\boxed{1\,012\,500}", "1012500", 1),
        (r"\boxed{12\,50}", "62", 0),
        (r"\boxed{4.2 \text{ billion}}", "4.2", 0),
        (r"So $\boxed{1}$ or $\boxed{2}$.", "2, 1", 1),
        (r"So $\boxed{1}$ or $\boxed{2}$.", "2", 0),
        ("The roots are $1$ and $2$.", "2, 1", 1),
        ("It costs $5 and the other $6, so the answer is $11.", "11", 1),
        ("The answer is 5 cm.", "5", 1),
        (r"\boxed{5 \text{ cm}}", "5", 1),
        (r"\boxed{50\%}", "50", 1),
        (r"We have $x + 1 = 6$. The answer is $x = 5$, as $5 + 1 = 6$.", "5", 1),
        ("The answer is not $5$.", "5", 0),
    ],
)
def test_math_match(output, reference, score):
    assert gk.score([output], [reference], "math_match")["math_match"][0] == score


@pytest.mark.parametrize(
    ("metric", "reference", "message"),
    [
        ("math_match", "nobody knows", "needs mathematics"),
        ("json_fields", "[1]", "needs a JSON object"),
        (gk.Metric("json_fields", key="cuont"), ORDER, "no reference has the field 'cuont'; they have item, count"),
    ],
)
def test_a_reference_that_cannot_be_read_is_refused_before_the_sweep(model, metric, reference, message, monkeypatch):
    monkeypatch.setattr(type(model.backend), "run", None)
    good = {"math_match": "2"}.get(metric, ORDER)
    with pytest.raises(ValueError, match=message):
        gk.sweep(model, [{"input": "a", "reference": good}, {"input": "b", "reference": reference}], [], metric=metric)


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(ImportError, match=r"pip install math-verify.*\[math\]"):
        gk.Metric("math_match")


def test_the_command_takes_options():
    texts = ["corpus_bleu tokenize=zh lowercase=True,f1", "json_fields key='to.a b' name=a", "math_match pass_at=4"]
    bleu, f1, field, passes = parse_metrics(texts)
    assert bleu.corpus.options == {"tokenize": "zh", "lowercase": True}
    assert (f1.name, field.name, passes.name) == ("f1", "a", "math_match_pass_at_4")
    assert field('{"to": {"a b": 1}}', {"id": 0, "references": ['{"to": {"a b": 1}, "c": 2}']}) == 1
    with pytest.raises(ValueError, match="options are for"):
        parse_metrics(["f1 tokenize=zh"])
