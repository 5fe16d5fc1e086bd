"""Corpus scores, against sacrebleu itself."""

import json
import random

import numpy as np
import pandas as pd
import pytest
import sacrebleu
from conftest import sized

import grugkit as gk
from grugkit.backends.backend import Generation
from grugkit.backends.local.backend import LocalBackend
from grugkit.backends.own_handler.endpoint import Endpoint
from grugkit.evidence.explaining import Wording, judge
from grugkit.evidence.scores import MetricSpec, spread_statistics

WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "big", "red", "old", "now", ",", "."]
ORACLES = {"corpus_bleu": sacrebleu.BLEU, "corpus_chrf": sacrebleu.CHRF}
SPACE = {"max_new_tokens": [4, 5, 6]}


def garbled(text, rng, share):
    return " ".join(rng.choice(WORDS) if rng.random() < share else word for word in text.split() if rng.random() > 0.1)


def rows(size, most_references=1):
    rng = random.Random(0)
    made = []
    for number in range(size):
        text = " ".join(rng.choices(WORDS, k=rng.randint(3, 25)))
        references = [text, *(garbled(text, rng, 0.2) for _ in range(number % most_references))]
        made.append(
            {"id": number, "input": f"{number}", "references": references, "half": number % 2, "three": number // 3}
        )
    return made


@pytest.fixture
def translator(model, monkeypatch):
    """It garbles the reference, and more so the higher max_new_tokens is. The baseline has 8."""

    def run(backend, tasks, *_):
        for task in tasks:
            level = task.setting["max_new_tokens"]
            text = garbled(
                task.example["references"][0], random.Random(f"{task.example['id']} {level} {task.seed}"), level / 25
            )
            yield task, text

    monkeypatch.setattr(LocalBackend, "run", run)
    monkeypatch.setattr(LocalBackend, "read", lambda _, task, text: Generation(text, "eos", len(text)))
    return model


def sweep(model, examples, space=SPACE, **options):
    return gk.sweep(model, examples, space, **{"metric": "corpus_bleu", "progress": False, **options})


def by_sacrebleu(oracle, table):
    streams = pd.DataFrame(table["references"].tolist()).astype(object)
    return oracle.corpus_score(
        table["output"].tolist(), streams.where(streams.notna(), None).T.to_numpy().tolist()
    ).score


def joined(results):
    return results.outputs.merge(results.examples.drop(columns="split"), on="id")


@pytest.mark.parametrize(("references", "options"), [(1, {}), (3, {"group": "three", "samples": 2})])
@pytest.mark.parametrize("name", ORACLES)
def test_each_side_and_slice_has_sacrebleus_score(translator, name, references, options):
    (other,) = set(ORACLES) - {name}
    sweep(translator, rows(90, references), {**SPACE, "temperature": [0, 1]}, metric=[name, other], **options)
    results = gk.Results.open()
    table = joined(results)

    def expected(metric, split, setting, query="id >= 0"):
        part = table.query(f"split == '{split}' and setting == {setting} and {query}")
        return by_sacrebleu(ORACLES[metric](), part)

    for row in results.table.to_dict("records"):
        for metric in ORACLES:
            assert row[metric] == pytest.approx(expected(metric, "tuning", row["setting"]), abs=1e-6)
            assert row[f"{metric}_low"] < row[metric] < row[f"{metric}_high"]
    best, verdict = results.table["setting"][0], results.verdict
    assert verdict.score == pytest.approx(expected(name, "holdout", best), abs=1e-6)
    assert verdict.gain == pytest.approx(verdict.score - expected(name, "holdout", 0), abs=1e-6)
    assert verdict.changes[other] == pytest.approx(expected(other, "holdout", best) - expected(other, "holdout", 0))
    for side in ("tuning", "holdout"):
        for row in results.slices("half", side=side).itertuples():
            assert row.score == pytest.approx(expected(name, side, best, f"half == {row.half}"), abs=1e-6)
            assert row.baseline_score == pytest.approx(expected(name, side, 0, f"half == {row.half}"), abs=1e-6)


@pytest.mark.parametrize("name", ORACLES)
def test_the_paired_interval_agrees_with_a_bootstrap_of_sacrebleus_statistics(translator, name):
    results = sweep(translator, rows(240), {"max_new_tokens": [4]}, metric=name, holdout=0.6, group="three")
    held_out, oracle = joined(results).query("split == 'holdout'"), ORACLES[name]()
    groups = [{}, {}]
    for row in held_out.itertuples():
        statistics = oracle._extract_corpus_statistics([row.output], [row.references])
        groups[row.setting].setdefault(row.three, []).extend(statistics)
    rng, gains = random.Random(1), []
    for _ in range(1000):
        drawn = rng.choices(list(groups[0]), k=len(groups[0]))
        old, new = (oracle._aggregate_and_compute([s for key in drawn for s in each[key]]).score for each in groups)
        gains.append(new - old)
    low, high = np.percentile(gains, [2.5, 97.5])
    assert results.verdict.interval == pytest.approx((low, high), abs=0.08 * (high - low))
    assert results.verdict.outcome == "better"


@pytest.mark.parametrize(("size", "differing"), [(12, 1.0), (30, 0.15), (40, 1.0)])
def test_two_equally_good_systems_are_rarely_called_better(size, differing, monkeypatch):
    monkeypatch.setattr("grugkit.evidence.bootstrap.PAIRED_DRAWS", 400)
    metric = gk.Metric("corpus_bleu")
    spec, rng = MetricSpec.of(metric), random.Random(size)
    references = [row["references"] for row in rows(300)]
    pool = [[metric.corpus.statistics(garbled(texts[0], rng, 0.25), texts) for _ in range(4)] for texts in references]
    better, runs = 0, sized(60, 200)
    for _ in range(runs):
        pairs = [rng.sample(outputs, 2) for outputs in rng.choices(pool, k=size)]
        pairs = [pair if rng.random() < differing else pair[:1] * 2 for pair in pairs]
        tables = []
        for side in zip(*pairs, strict=True):
            table = spread_statistics(pd.DataFrame({"corpus_bleu statistics": side}), spec)
            tables.append(table.assign(corpus_bleu=50.0, new_tokens=5, decoded_tokens=5, cost=10, prompt_tokens=5))
        better += judge(*tables, [spec], Wording("the winner")).outcome == "better"
    print(f"{size} units, of which {differing:.0%} differ: {better / runs:.1%}")
    assert better / runs <= 0.05


def test_it_bounds_compares_draws_and_carries_its_signature(translator, tmp_path):
    examples = rows(80)
    old = sweep(translator, examples, {"max_new_tokens": [7]})
    new = sweep(translator, examples, require={"corpus_bleu": f"< {old.table['corpus_bleu'].max() + 12}"})
    assert new.table["meets"].tolist() == (new.table["corpus_bleu"] < old.table["corpus_bleu"].max() + 12).tolist()
    assert gk.Results.open().against(old).score == pytest.approx(new.verdict.score)
    assert gk.compare({"old": old, "new": new}).verdict.gain == pytest.approx(new.verdict.gain)
    signature = f"nrefs:1|case:mixed|eff:no|tok:13a|smooth:exp|version:{sacrebleu.__version__}"
    assert signature in new.report("report.html").read_text()
    assert json.loads((new.export("out") / "tuning.json").read_text())["evidence"]["metric"]["signature"] == signature
    by_characters = sweep(translator, examples, metric=gk.Metric("corpus_bleu", options={"tokenize": "char"}))
    assert by_characters.verdict.tried_before > new.verdict.tried_before
    with pytest.raises(ValueError, match="was not scored with corpus_bleu.*tok:char"):
        gk.Results.open().against(old)


def test_a_range_is_searched_by_it(translator):
    results = sweep(translator, rows(30), {"max_new_tokens": gk.Range(1, 24)}, trials=24)
    assert results.best["max_new_tokens"] <= 4


@pytest.mark.parametrize(("options", "name"), [({"race": True}, "race"), ({"verdict": "simultaneous"}, "simultaneous")])
def test_a_method_that_needs_a_score_for_each_example_refuses_it(translator, options, name):
    with pytest.raises(ValueError, match=f"{name}.*corpus_bleu.*sentence_bleu"):
        sweep(translator, rows(40), **options)
    assert "corpus_bleu" in sweep(translator, rows(40), metric=["sentence_bleu", "corpus_bleu"], **options).table


def test_options_reach_sacrebleu():
    outputs, references = ["猫坐在垫子上面。", "今天天气很好。"], ["猫坐在垫子上。", "今天的天气很好。"]
    metrics = [
        gk.Metric("corpus_bleu", options={"tokenize": "zh"}),
        gk.Metric("corpus_chrf", options={"word_order": 2}),
    ]
    oracles = [sacrebleu.BLEU(tokenize="zh"), sacrebleu.CHRF(word_order=2)]
    expected = [oracle.corpus_score(outputs, [references]).score for oracle in oracles]
    assert gk.score(outputs, references, metrics).mean().tolist() == pytest.approx(expected)
    with pytest.warns(UserWarning, match="without spaces.*tokenize"):
        gk.score(outputs, references, "corpus_bleu")
    for options in ({"tokenise": "zh"}, {"tokenize": "klingon"}):
        with pytest.raises(ValueError, match="refuses the options"):
            gk.Metric("corpus_bleu", options=options)


@pytest.mark.hub
def test_a_tuned_translator_serves_the_score_that_was_reported(public_data):
    examples = gk.read_examples(public_data / "ntrex_en_de.jsonl")
    examples = examples[examples["input"].str.len() < 70][:10]
    profile = gk.Profile(template="translate English to German: {input}", defaults={"max_new_tokens": 40})
    with gk.load("google-t5/t5-small", profile, device="cpu") as model:
        results = sweep(model, examples, {"num_beams": [2, 4], "length_penalty": [0.6, 1.4]})
    serve = Endpoint(results.export("out", setting=results.best, handler="plain").resolve() / "handler.py")
    held_out = results.examples.query("split == 'holdout'")
    replies = [reply["generated_text"] for reply in serve({"inputs": held_out["input"].tolist()})]
    assert by_sacrebleu(sacrebleu.BLEU(), held_out.assign(output=replies)) == pytest.approx(results.verdict.score)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("corpus_chrf", {"word_order": 2}),
        ("corpus_chrf", {"word_order": 1, "lowercase": True, "whitespace": True, "beta": 1}),
        ("corpus_chrf", {"eps_smoothing": True, "char_order": 9}),
        ("corpus_bleu", {"smooth_method": "add-k", "lowercase": True}),
        ("corpus_bleu", {"tokenize": "char", "max_ngram_order": 2}),
    ],
)
def test_every_option_gives_sacrebleus_score(name, options):
    rng = random.Random(0)
    words = ["The", "the", "cat,", "(sat)", "on", "!", "mat.", "a"]
    outputs, first, second = (
        [" ".join(rng.choices(words, k=rng.randint(low, 5))) for _ in range(40)] for low in (0, 1, 1)
    )
    scores = gk.score(outputs, list(zip(first, second, strict=True)), gk.Metric(name, options=options))
    assert scores[name][0] == pytest.approx(
        ORACLES[name](**options).corpus_score(outputs, [first, second]).score, abs=1e-9
    )


@pytest.mark.parametrize("name", ["sentence_bleu", "sentence_chrf"])
def test_sentence_scores_are_sacrebleus(name, public_data):
    table = gk.read_examples(public_data / "scitldr.jsonl")[:60]
    texts = [*table["title"][:-2], "", "learning"]
    expected = [getattr(sacrebleu, name)(*pair).score for pair in zip(texts, table["references"], strict=True)]
    assert gk.score(texts, table, name)[name].tolist() == expected and len(set(expected)) > 50


def test_sacrebleus_options_reach_it():
    metric = gk.Metric("sentence_bleu", options={"tokenize": "zh"})
    expected = sacrebleu.sentence_bleu("今天天气好", ["今天天气很好"], tokenize="zh").score
    assert gk.score(["今天天气好"], ["今天天气很好"], metric).iloc[0, 0] == expected > 0
