import functools
import shutil
import subprocess
import sys

import pytest
import tiny
import torch
import transformers

import grugkit as gk
from grugkit.decoding import engine as engine_module
from grugkit.decoding import hardware

SPACE = [{"num_beams": [1, 3], "repetition_penalty": [1.0, 1.5]}, {"temperature": [0.5, 1.5]}]


def sweep(model, examples, space=SPACE, **options):
    return gk.sweep(model, examples, space, **{"metric": tiny.letters, "progress": False, **options})


def made(results):
    return results.work["tree"] + results.work["generate"]


def test_every_output_is_what_generate_gives(model, examples, llama):
    results = sweep(model, examples[:8], samples=2)
    oracle, words = transformers.AutoModelForCausalLM.from_pretrained(llama), tiny.tokenizer()
    inputs = {example["id"]: example["input"] for example in examples}
    for row in results.outputs.to_dict("records"):
        ids = words.apply_chat_template([{"role": "user", "content": inputs[row["id"]]}], add_generation_prompt=True)[
            "input_ids"
        ]
        tokens = tiny.generate(oracle, ids, row["seed"], **results.setting(row["setting"]))
        assert (row["output"], row["new_tokens"]) == (words.decode(tokens, skip_special_tokens=True), len(tokens))
        assert row["finish_reason"] == ("eos" if tokens[-1] in (tiny.EOS, tiny.END) else "length")
    assert (results.work["tree"], results.work["generate"]) == (len(results.outputs), 0)
    plain = sweep(model, examples[:8], samples=2, engine="generate", store=None)
    assert plain.outputs.equals(results.outputs) and plain.work["tree"] == 0


def test_the_table_ranks_tuning_means_and_only_two_settings_are_held_out(model, examples):
    results = sweep(model, examples, metric=[tiny.letters, "f1"])
    outputs, table = results.outputs, results.table
    means = outputs[outputs["split"] == "tuning"].groupby("setting")["letters"].mean()
    assert table["letters"].tolist() == pytest.approx(sorted(means, reverse=True))
    assert (table["letters_low"] <= table["letters"]).all() and results.best == results.setting(table.iloc[0])
    held = outputs[outputs["split"] == "holdout"].groupby("setting")["letters"].mean()
    assert set(held.index) == {0, table["setting"][0]}
    assert results.verdict.gain == pytest.approx(held[table["setting"][0]] - held[0])
    assert set(results.verdict.changes) == {"f1", "new_tokens"}
    assert results.origins["max_new_tokens"] == "profile" and results.origins["num_beams"] == "transformers"


def test_the_split_follows_the_input_or_the_group(model, examples):
    def sides(rows, **options):
        return dict(sweep(model, rows, [], **options).outputs[["id", "split"]].values)

    whole = sides(examples)
    assert sides(examples[:9:-1], seed=5).items() <= whole.items()
    grouped = sides(examples, group="topic")
    assert all(grouped[f"e{n}"] == grouped[f"e{n + 1}"] for n in range(0, 48, 2))
    assert sweep(model, examples, group="topic").verdict.units == list(grouped.values()).count("holdout") / 2


def by_length(tuning, holdout, held):
    """A metric that likes long outputs this much on each side."""
    return lambda text, example: (holdout if example["id"] in held else tuning) * len(text)


@pytest.fixture
def held(model, examples):
    return set(sweep(model, examples, []).outputs.query("split == 'holdout'")["id"])


def test_a_winner_that_loses_on_held_out_examples_is_not_exported(model, examples, held):
    results = sweep(model, examples, {"max_new_tokens": [2]}, metric=by_length(-1, 1, held))
    assert (results.best["max_new_tokens"], results.verdict.outcome) == (2, "keep")
    assert gk.load(model.identity.name, results.export("out")).profile.defaults["max_new_tokens"] == 8


def test_lower_can_be_better(model, examples):
    results = sweep(
        model, examples, {"max_new_tokens": [2]}, metric=gk.Metric(by_length(1, 1, ()), lower_is_better=True)
    )
    assert (results.best["max_new_tokens"], results.verdict.outcome) == (2, "better") and results.verdict.gain > 0


def test_few_or_no_held_out_examples(model, examples):
    options = {"space": {"max_new_tokens": [12]}, "metric": by_length(1, 1, ())}
    assert sweep(model, examples[:12], **options).verdict.outcome == "unclear"
    assert sweep(model, examples[:12], holdout=1e-9, **options).verdict.outcome == "unclear"
    assert sweep(model, examples[:12], holdout=0, **options).verdict.outcome == "unconfirmed"


def test_ties_go_to_the_cheaper_setting(model, examples):
    results = sweep(model, examples[:9], {"num_beams": [4, 1], "max_new_tokens": [3]}, metric=lambda *_: 0.5)
    assert (results.best["num_beams"], results.best["max_new_tokens"]) == (1, 3)


@pytest.mark.parametrize("holdout", [0, 0.3])
def test_no_winner_is_claimed_in_a_stalemate(model, examples, holdout):
    zero = sweep(model, examples, {"max_new_tokens": [2]}, metric="exact_match", holdout=holdout).verdict
    assert zero.outcome == "keep" and "every setting scored 0" in str(zero)
    same = sweep(model, examples, {"temperature": [0.5], "top_k": [1]}, holdout=holdout).verdict
    assert same.outcome == "keep" and "same outputs" in str(same)


def test_cut_off_outputs_are_shown(model, examples):
    results = sweep(model, examples, {"min_new_tokens": [3], "max_new_tokens": [3]})
    assert results.table.set_index("setting").loc[1, "cut_off"] == 1
    assert "cut off at max_new_tokens" in str(results.verdict)


def test_the_user_is_told_of_merges_fallbacks_and_shortening(model, examples, capsys):
    with pytest.warns(UserWarning) as caught:
        rows = [*examples[:4], {"id": "long", "input": "x" * 500, "reference": "y"}]
        results = sweep(
            model.with_profile(gk.Profile(context=100, shorten="end")),
            rows,
            {"do_sample": [False], "temperature": [0.5, 0.9]},
        )
    said = " ".join(str(warning.message) for warning in caught)
    assert (
        "temperature is inactive" in said
        and "transformers' fallback" in said
        and "1 of 5 inputs had to be shortened" in said
    )
    assert "1 setting merged" in capsys.readouterr().err and len(results.table) == 1
    assert caught[0].filename == __file__


def test_recited_references_get_a_warning():
    answer = "This long answer was in the training data, and so it comes back word for word, every time."
    model = gk.load(tiny.scripted(tiny.model(), tiny.tokenizer(), answer), gk.Profile(defaults={"max_new_tokens": 99}))
    chat = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": answer}]}]
    with pytest.warns(UserWarning, match="word for word"):
        sweep(model, chat, [], holdout=0)


def test_confirm_counts_earlier_candidates(model, examples):
    results = sweep(model, examples, {"max_new_tokens": [12]}, metric=by_length(1, 1, ()))
    first, second = results.confirm({"max_new_tokens": 2}), results.confirm({"max_new_tokens": 16})
    assert (first.outcome, first.tried_before, second.outcome, second.tried_before) == ("keep", 1, "better", 2)
    assert "judged 2 other settings" in str(second)
    assert results.verdict.tried_before == 0 and len(results.table) == 2
    assert sweep(model, examples, {"max_new_tokens": [12]}, metric=by_length(1, 1, ())).verdict.tried_before == 2


def test_against_pairs_by_input_and_rescores(model, examples):
    long = sweep(model, examples, [], baseline={"max_new_tokens": 12}, metric=by_length(1, 1, ()))
    renamed = [{**example, "id": index} for index, example in enumerate(examples[::-1])]
    short = sweep(model, renamed, [], baseline={"max_new_tokens": 2}, metric=by_length(50, 50, ()))
    lengths = [run.outputs.query("split == 'holdout'")["output"].str.len().mean() for run in (long, short)]
    verdict = long.against(short)
    assert verdict.outcome == "better" and verdict.gain == pytest.approx(lengths[0] - lengths[1])
    with pytest.raises(ValueError, match="in common"):
        long.against(sweep(model, [{"input": f"other {n}"} for n in range(9)], []))


def test_a_template_can_name_other_columns(model, examples):
    model = model.with_profile(model.profile.replace(template="{topic}: {input} {{literal}}", chat=False))
    assert model.prompt({"input": "a {topic} {0}", "topic": "t"}) == "t: a {topic} {0} {literal}"
    assert sweep(model, examples[:1], [], holdout=0).outputs["output"][0] == model.generate(examples[0])
    with pytest.raises(ValueError, match=r"names \{topic\}"):
        sweep(model, [{"input": "x"}], [], holdout=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"num_beam": [2]}}, "did you mean"),
        ({"baseline": {"top_p": 7}}, "top_p"),
        ({"metric": "number_match"}, "example 'e0'"),
        ({"holdout": 30}, "holdout"),
        ({"group": "nope"}, "not a column"),
        ({"samples": 0}, "samples"),
        ({"engine": "fast"}, "engine"),
        ({"space": {"typical_p": [0.5], "do_sample": [True]}, "engine": "tree"}, "typical_p"),
        ({"space": {"bad_words_ids": ["oops"]}}, "generate refuses"),
        ({"space": {"temperature": gk.Range(0.1, 1)}}, "trials="),
        ({"metric": gk.Metric("f1", name="output")}, "cannot be called"),
    ],
)
def test_bad_input_fails_before_any_generation(model, examples, options, message):
    model.model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(ValueError, match=message):
        sweep(model, examples, **options)


def test_a_repeated_or_widened_sweep_generates_only_what_is_new(model, examples, llama):
    first = sweep(model, examples[:10], holdout=0)
    again = sweep(gk.load(llama, model.profile), examples[:10], holdout=0)
    assert made(again) == 0 and again.outputs.equals(first.outputs)
    assert made(sweep(model, examples[:11], [*SPACE, {"num_beams": [2]}], holdout=0)) == 6 + 11


def test_new_metrics_and_references_rescore_without_generating(model, examples):
    first = sweep(model, examples[:6], [], holdout=0, metric=gk.Metric(lambda *_: 1, name="m"))
    rows = [
        {**example, "reference": text + " x"} for example, text in zip(examples, first.outputs["output"], strict=False)
    ]
    again = sweep(model, rows, [], holdout=0, metric=[gk.Metric(lambda *_: 2, name="m"), "f1"])
    assert made(again) == 0 and again.table["m"][0] == 2 and again.table["f1"][0] > 0.3


def test_a_bad_score_names_its_example_and_loses_nothing(model, examples):
    with pytest.raises(ValueError, match="example 'e3'"):
        sweep(model, examples[:6], holdout=0, metric=lambda _, row: float("inf") if row["id"] == "e3" else 0)
    assert made(sweep(model, examples[:6], holdout=0)) == 0


def test_nothing_stale_is_reused(examples, tmp_path):
    folder, profile = tiny.save(tmp_path / "m"), gk.Profile(defaults={"max_new_tokens": 4})

    def fresh(profile=profile, **options):
        return sweep(gk.load(folder, profile, **options), examples[:3], [], holdout=0).work["tree"] == 3

    assert fresh() and not fresh()
    assert (
        fresh(profile.replace(template="Q: {input}"))
        and fresh(dtype="bfloat16")
        and fresh(profile.replace(eos_token_id=2))
    )
    assert fresh(profile.replace(defaults={"max_new_tokens": 4, "repetition_penalty": 1.1}))
    other = tiny.save(tmp_path / "other", seed=1) / "model.safetensors"
    shutil.copystat(folder / "model.safetensors", other)
    shutil.copy2(other, folder)
    assert fresh()


def test_another_hub_revision_is_not_reused(examples, llama, monkeypatch):
    from grugkit.backends import checkpoint

    counts = []
    for commit in "aab":
        monkeypatch.setattr(checkpoint, "find_place", lambda *_, c=commit: checkpoint.Place(str(llama), c * 40, llama))
        counts.append(made(sweep(gk.load("some/model"), examples[:3], [], holdout=0, baseline={"max_new_tokens": 2})))
    assert counts == [3, 0, 3]


def test_a_model_in_memory_is_never_reused(examples):
    model = gk.load((tiny.model(), tiny.tokenizer()), gk.Profile(defaults={"max_new_tokens": 4}))
    assert [made(sweep(model, examples[:3], [], holdout=0)) for _ in range(2)] == [3, 3]


@pytest.fixture
def sixteen(llama, examples):
    model = gk.load(llama, gk.Profile(defaults={"max_new_tokens": 8}), device="cpu", dtype="bfloat16")
    return model, functools.partial(sweep, model, examples[:16], {"max_new_tokens": [12]}, metric=by_length(1, 1, ()))


def test_in_16_bits_the_verdict_runs_on_the_tree_and_says_how_many_replays_agree(sixteen, monkeypatch):
    _, run = sixteen
    served, real = [], engine_module.run_generate

    def first_differs(*arguments):
        served.append(real(*arguments))
        return served[-1] if len(served) > 1 else (20, 21, tiny.EOS)

    monkeypatch.setattr(engine_module, "run_generate", first_differs)
    results = run()
    assert (results.work["tree"], results.work["generate"]) == (len(results.outputs), 4)
    assert "ran in batches" in str(results.verdict) and "3 of 4 requests replayed" in str(results.verdict)
    again = run()
    assert made(again) == 0 and again.verdict == results.verdict == gk.Results.open().verdict


def test_as_served_runs_the_held_out_pair_through_the_handler_and_is_reused(sixteen, examples):
    model, run = sixteen
    results = run(as_served=True)
    held, inputs = results.outputs.query("split == 'holdout'"), {row["id"]: row["input"] for row in examples}
    assert results.work["generate"] == len(held) > 0 and "as they are served" in results.notes[-1]
    assert held["output"].tolist() == [
        model.generate(inputs[r.id], max_new_tokens=r.max_new_tokens) for r in held.itertuples()
    ]
    later = run()
    assert made(later) == 0 and later.outputs.equals(results.outputs) and "batches" not in str(later.verdict)


def test_only_a_batched_verdict_speaks_of_batches(sixteen, model, examples):
    assert "batches" not in str(sixteen[1](engine="generate").verdict) + str(sweep(model, examples).verdict)


def limit_memory(model, too_much):
    def check(_, args):
        if too_much(args[0]):
            raise torch.OutOfMemoryError("CUDA out of memory")

    return model.model.get_input_embeddings().register_forward_pre_hook(check)


def test_running_out_of_memory_retries_smaller_with_the_same_results(model, examples, monkeypatch):
    expected = sweep(model, examples[:6], store=None)
    limit_memory(model, lambda ids: len(ids) > 4)  # narrower than one example's tree
    handling = []
    monkeypatch.setattr(engine_module, "release_memory", lambda: handling.append(sys.exception()))
    results = sweep(model, examples[:6], store=None)
    assert results.outputs.equals(expected.outputs)
    assert results.work["retries"] == len(handling) > 1 and not any(handling)


@pytest.mark.parametrize("engine", ["auto", "generate"])
def test_an_example_that_cannot_fit_is_named_and_the_rest_are_kept(model, examples, engine, monkeypatch):
    monkeypatch.setattr(engine_module, "release_memory", lambda: None)

    def check(_, args, keywords):
        if keywords["position_ids"].max() > 200:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.model.register_forward_pre_hook(check, with_kwargs=True)
    with pytest.raises(MemoryError, match="example 'huge'"):
        sweep(model, [*examples[:4], {"id": "huge", "input": "x" * 300, "reference": "y"}], holdout=0, engine=engine)
    assert made(sweep(model, examples[:4], holdout=0)) == 0


def test_the_batch_sizes_itself_to_free_memory(model, examples, monkeypatch):
    widths = []
    limit_memory(model, lambda ids: widths.append(len(ids)))
    roomy = sweep(model, examples[:8], store=None)
    widest, widths[:] = max(widths), []
    monkeypatch.setattr(hardware, "free_bytes", lambda _: 80_000)
    assert sweep(model, examples[:8], store=None).outputs.equals(roomy.outputs)
    assert max(widths) < 10 < widest


def test_racing_drops_losers_and_leaves_the_verdict_alone(model, examples):
    options = {"space": {"max_new_tokens": [1, 2, 3, 16]}, "metric": by_length(1, 1, ()), "store": None}
    full, raced = sweep(model, examples, **options), sweep(model, examples, race=True, **options)
    seen, everything = raced.table.set_index("max_new_tokens")["examples"], full.table["examples"][0]
    assert seen.to_dict() == {16: everything, 8: everything, 3: 16, 2: 16, 1: 16}
    assert raced.verdict == full.verdict and made(raced) < made(full)


@pytest.mark.parametrize("race", [False, True])
def test_ranges_are_searched_in_waves_and_repeat_from_the_store(model, examples, race):
    options = {
        "space": {"temperature": gk.Range(0.2, 2, log=True), "max_new_tokens": gk.Range(1, 24)},
        "trials": 20,
        "race": race,
    }
    options["metric"] = lambda text, _: -abs(len(text) - 3)
    results = sweep(model, examples, **options)
    searched = results.table.query("not baseline")
    assert 12 < len(searched) <= 20 and searched["temperature"].between(0.2, 2).all()
    assert 2 <= results.best["max_new_tokens"] <= 4 and results.work["generate"] == 0
    again = sweep(model, examples, **options)
    assert made(again) == 0 and again.table.equals(results.table)


def test_importing_is_light_and_silent(tmp_path):
    code = "import sys, grugkit; assert not {'torch', 'pandas', 'transformers', 'matplotlib'} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr, list(tmp_path.iterdir())) == (0, b"", b"", [])
    assert all(getattr(gk, name) for name in gk.__all__)
