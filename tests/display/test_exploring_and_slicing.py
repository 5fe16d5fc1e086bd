"""Exploring one input, slices, and what the figures of effects and of the verdict draw."""

import numpy as np
import pandas as pd
import pytest
import tiny
from scipy import stats
from test_tables_and_figures import Page

import grugkit as gk
from grugkit.backends.local.backend import LocalBackend
from grugkit.display.diffs import marked
from grugkit.display.exploration import Exploration

QUIET = {"store": None, "progress": False}


@pytest.mark.parametrize("given", ["Why?", [{"role": "user", "content": "Hi"}], {"input": "Why?"}])
def test_explore_gives_the_texts_of_generate_in_one_pass(model, given):
    space = [{"num_beams": [1, 3], "system": [None, "Be brief."]}, {"temperature": [0.5, 2], "max_new_tokens": [4]}]
    model.explore("so that the tree's trial is over", {})
    calls = []
    hook = model.model.register_forward_hook(lambda *_: calls.append(1))
    table = model.explore(given, space, seed=7).table
    hook.remove()
    points = [{}, {"system": "Be brief."}, {"num_beams": 3}, {"num_beams": 3, "system": "Be brief."}]
    points += [{"temperature": value, "max_new_tokens": 4} for value in (0.5, 2)]
    assert table["output"].tolist() == [model.generate(given, seed=7, **point) for point in points]
    assert len(calls) <= 8 and table["baseline"].tolist() == [True] + [False] * 5


def test_equal_outputs_are_shown_once_and_the_others_where_they_part():
    outputs = ["The cat sat.", "A dog.", "The cat ran off.", "The cat sat.", "The cat"]
    table = pd.DataFrame(
        {"output": outputs, "baseline": [True] + [False] * 4, "finish_reason": [*["eos"] * 4, "length"]}
    )
    shown = Exploration(table, list("abcde"))
    assert repr(shown).splitlines() == [
        "5 settings wrote 4 distinct outputs:",
        "├─ The cat",
        "│  ├─ (ends)",
        "│  │    ← e (cut off)",
        "│  ├─ sat.",
        "│  │    ← a (baseline); d",
        "│  └─ ran off.",
        "│       ← c",
        "└─ A dog.",
        "     ← b",
    ]
    assert "".join(Page(shown._repr_html_()).texts).count("The cat sat.") == 1
    assert 'opacity:0.5">The cat</span><span style="font-weight:bold;background:#0072B240"> ran<' in shown._repr_html_()


@pytest.mark.parametrize(
    ("first", "second", "only"),
    [
        ("a b c", "a x c d", ["b", "x", "d"]),
        ("今天好", "明天好", ["今", "明"]),
        ("ذهب الولد", "ذهب الوالد", ["الولد", "الوالد"]),
    ],
)
def test_differences_are_marked_by_whole_words_in_any_script(first, second, only):
    a, b = marked(first, second)
    assert ["".join(Page(html).texts) for html in (a, b)] == [first, second]
    assert [part.partition(">")[2].partition("<")[0] for part in (a + b).split("<span")[1:]] == only


def test_slices_by_hand(model, echo):
    """The winner writes 9 tokens and scores the column `win`; the baseline scores 0.5."""
    wins = {"a": [1, 0.7, 0.4], "b": [0.5, 0.7], None: [0.6]}
    rows = [{"kind": kind, "win": win} for kind, values in wins.items() for win in values]
    rows = [{**row, "input": "x" * (n + 1)} for n, row in enumerate(rows)]
    metric = gk.Metric(lambda _, row: row["win"] if row["new_tokens"] == 9 else 0.5, name="m")
    results = gk.sweep(model, rows, {"max_new_tokens": [9]}, metric=metric, holdout=0, **QUIET)
    table = results.slices("kind")
    assert table["kind"][:2].tolist() == ["a", "b"] and table["examples"].tolist() == [3, 2, 1]
    assert table["gain"].tolist() == pytest.approx([0.2, 0.1, 0.1]) and set(table["side"]) == {"tuning"}
    # Gains of 0.5, 0.2 and -0.1, and half each of 0.5 and -0.5: a mean of 0.6 / 4, and squares that sum to 0.55.
    reach = stats.t.ppf(0.975, 2) * np.sqrt((0.55 - 4 * 0.15**2) / 3 / 4)
    assert table.loc[0, ["gain_low", "gain_high"]].tolist() == pytest.approx([0.15 - reach, 0.15 + reach])
    lengths = results.slices("input_length")
    assert lengths["input_length"].tolist() == ["1 to 2", "3", "4 to 5", "6"]
    assert lengths["gain"].tolist() == pytest.approx([0.35, -0.1, 0.1, 0.1])
    figure = results.plot("slices", x="kind")
    assert figure.axes[0].collections[-1].get_offsets()[:, 0].tolist() == table["gain"].tolist()
    assert "flatter the winner" in figure.get_suptitle()


def test_slices_and_the_verdicts_figure_show_the_held_out_side(model, examples):
    results = gk.sweep(model, [{**e, "all": 1} for e in examples], {"max_new_tokens": [2, 16]}, metric=tiny.letters)
    verdict, (line,) = results.verdict, results.slices("all").to_dict("records")
    assert (line["side"], line["units"]) == ("holdout", verdict.units)
    assert [line[name] for name in ("gain", "gain_low", "gain_high")] == pytest.approx(
        [verdict.gain, *verdict.interval]
    )
    top, bottom = results.plot("verdict").axes
    assert sum(bar.get_height() for bar in top.patches) == verdict.units
    assert bottom.collections[0].get_segments()[0][:, 0].tolist() == list(verdict.interval)
    with pytest.raises(ValueError, match=r"call results.confirm\(setting\) first"):
        results.slices("all", setting={"max_new_tokens": 2})
    few = gk.sweep(model, examples[:4], {"max_new_tokens": [2]}, metric=tiny.letters, holdout=1e-9)
    assert "no held-out example" in few.plot("verdict").get_suptitle()
    with pytest.raises(ValueError, match="there are: topic, all, input_length"):
        results.slices("colour")


@pytest.fixture
def made_up(model, monkeypatch):
    """Each generation's score is its setting's, as the sum of known effects."""
    effects = {
        "num_beams": {1: 0, 2: 30, 4: 40},
        "repetition_penalty": {1.0: 0, 1.1: 10, 1.15: 15, 1.2: 20},
        "temperature": {None: 0, 0.3: -5, 0.7: -25, 0.9: -33, 1.0: -45},
    }

    def run(backend, tasks, *_):
        for task in tasks:
            score = 50 + sum(effect[task.setting.get(name)] for name, effect in effects.items())
            yield task, [20] * score

    monkeypatch.setattr(LocalBackend, "run", run)
    metric = gk.Metric(lambda _, row: row["new_tokens"], name="m")
    return lambda space, **options: gk.sweep(
        model, [{"input": "x"}], space, metric=metric, holdout=0, **QUIET, **options
    )


def test_effects_compare_like_with_like_on_unlike_grids(made_up):
    space = [
        {"num_beams": [1, 2, 4], "repetition_penalty": [1.0, 1.2]},
        {"temperature": [0.3, 0.7], "top_p": [0.9], "repetition_penalty": [1.0, 1.1]},
    ]
    drawn = {}
    for axes in (
        made_up(space, baseline={"temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.15}).plot("effects").axes
    ):
        ticks = [tick.get_text() for tick in axes.get_xticklabels()]
        means = {ticks[int(x)]: y for x, y in axes.lines[0].get_xydata()}
        drawn[axes.get_xlabel()] = means, [tick for tick in ticks if tick not in means]
    assert drawn == {
        "num_beams, against 1": ({"1": 0, "2": 30, "4": 40}, []),
        "repetition_penalty, against 1.0": ({"1.0": 0, "1.1": 10, "1.2": 20}, ["1.15\nno pair"]),
        "temperature, against off": ({"off": 0, "0.3": -5, "0.7": -25}, ["0.9\nno pair"]),
    }


def test_the_default_heatmap_of_the_default_space_is_full(made_up):
    axes = made_up(None).plot("heatmap").axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("num_beams", "repetition_penalty")
    assert axes.images[0].get_array().tolist() == [[50, 80, 90], [60, 90, 100], [70, 100, 110]]


def test_figures_of_a_search_claim_no_pairs(model, examples):
    space = {"temperature": gk.Range(0.2, 2), "repetition_penalty": gk.Range(1, 2)}
    results = gk.sweep(model, examples[:4], space, metric=tiny.letters, trials=12, holdout=0, **QUIET)
    assert [len(axes.collections[0].get_offsets()) for axes in results.plot("effects").axes] == [12, 13]
    assert "other parameters vary too" in results.plot("heatmap").get_suptitle()
