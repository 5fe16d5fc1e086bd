"""The whole decision, through `sweep`: what counts as one observation, and as one try."""

import random
import warnings

import pytest
import tiny
from conftest import sized

import grugkit as gk

QUIET = {"store": None, "progress": False}


# Rows as (input, user), the column that the noise follows, and `group=`.
SHAPES = {
    "distinct inputs": ([(n, 0) for n in range(60)], "input", None),
    "6 inputs, 12 copies": ([(n % 6, 0) for n in range(72)], "input", None),
    "40 inputs, 3 copies": ([(n % 40, 0) for n in range(120)], "input", None),
    "40 groups": ([(n, n % 40) for n in range(120)], "user", "user"),
    "3 inputs, 50 users": ([(n % 3, n % 50) for n in range(100)], "input", "user"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_noise_is_rarely_called_better(shape, model, echo):
    """The best of 8 nearly always leads on the examples that chose it, so judging on those would fail here."""
    (rows, follows, group), outcomes = SHAPES[shape], []

    def noise(prediction, example):
        return random.Random(f"{example[follows]} {prediction}").random()

    has_few_units = len({n for n, _ in rows}) < 10  # then no run can be called better, unless copies are miscounted
    for seed in range(sized(4, 20) if has_few_units else sized(20, 60)):
        examples = [{"input": f"{seed} {n}", "user": f"{seed} u{user}"} for n, user in rows]
        with warnings.catch_warnings(action="ignore"):
            results = gk.sweep(model, examples, {"max_new_tokens": range(1, 9)}, metric=noise, group=group, **QUIET)
        outcomes.append(results.verdict.outcome)
        sides = results.outputs.assign(unit=lambda frame, e=examples: [e[n][follows] for n in frame["id"]])
        assert sides.groupby("unit")["split"].nunique().max() == 1
        assert results.verdict.units in (sides[sides["split"] == "holdout"]["unit"].nunique(), 1)
    print(f"{shape}: better in {outcomes.count('better')} of {len(outcomes)}")
    assert outcomes.count("better") <= 0.05 * len(outcomes) < outcomes.count("unclear")


def sweep(model, examples, **options):
    return gk.sweep(model, examples, {"max_new_tokens": [2, 3]}, **{"metric": tiny.letters, **QUIET, **options})


def test_the_user_is_told_of_inputs_that_are_not_independent(model, echo):
    with pytest.warns(UserWarning, match="72 examples hold only 6 distinct inputs"):
        sweep(model, [{"input": f"q{n % 6}"} for n in range(72)])
    with pytest.warns(UserWarning, match="50 groups count as 3"):
        sweep(model, [{"input": f"q{n % 3}", "user": n} for n in range(50)], group="user")
    texts = [text for n in range(20) for text in (f"Why {n}?", f" why  {n}?")]
    with pytest.warns(UserWarning, match="differ only in case or spaces") as caught:
        sides = sweep(model, [{"input": text} for text in texts]).outputs.groupby("id")["split"].first()
    astride = 2 * sum(sides[n] != sides[n + 1] for n in range(0, 40, 2))
    assert any(str(warning.message).startswith(f"{astride} inputs") for warning in caught)


def test_columns_that_the_template_names_tell_rows_apart(model):
    examples = [{"input": "Summarize.", "doc": f"text {n}"} for n in range(40)]
    profile = gk.Profile(template="{doc} {input}", defaults={"max_new_tokens": 4, "temperature": 1e4})
    runs = [
        gk.sweep(model.with_profile(profile.replace(template=template)), examples, [], metric=tiny.letters, **QUIET)
        for template in ("{doc} {input}", "{input}\n{doc}")
    ]
    first, second = (run.outputs.groupby("id")["split"].first() for run in runs)
    assert first.equals(second) and set(first) == {"tuning", "holdout"}
    outputs = runs[0].outputs["output"]
    assert outputs.nunique() > 0.8 * len(outputs)  # at this temperature only the seed decides the text


def test_a_unique_input_keeps_its_side_among_copies_and_under_any_template(model, examples, echo):
    alone = sweep(model, examples).outputs.groupby("id")["split"].first()
    more = [*examples, *({**examples[0], "id": f"c{n}"} for n in range(3))]
    with pytest.warns(UserWarning, match="distinct inputs"):
        among = sweep(model.with_profile(gk.Profile(template="{topic} {input}")), more)
    assert among.outputs.groupby("id")["split"].first()[alone.index].equals(alone)


def test_another_seed_is_another_try_only_for_a_sampled_candidate(model, examples):
    def tries(space, store):
        def longer(prediction, example):
            return len(prediction)

        runs = [gk.sweep(model, examples, space, metric=longer, seed=seed, store=store) for seed in (1, 2, 3, 3)]
        return [run.verdict.tried_before for run in runs]

    longer = {"min_new_tokens": 12, "max_new_tokens": 12}
    assert tries({**longer, "temperature": 0.5}, "a.db") == [0, 1, 2, 2]
    assert tries(longer, "b.db") == [0, 0, 0, 0]


@pytest.mark.parametrize(("dtype", "replayed", "generated"), [("bfloat16", 4, 8), ("float32", 0, 0)])
def test_generate_reuses_the_trees_rows_only_where_they_are_its_own(llama, examples, dtype, replayed, generated):
    with gk.load(llama, gk.Profile(defaults={"max_new_tokens": 2}), device="cpu", dtype=dtype) as model:
        runs = [
            sweep(model, examples[:6], store="s.db", holdout=0, engine=engine)
            for engine in ("tree", "generate", "generate")
        ]
    assert [run.work["generate"] for run in runs] == [replayed, generated, 0]
