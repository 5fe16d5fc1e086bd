"""Models, adapters and handlers that are unlike the usual ones."""

import sys

import peft
import pytest
import tiny
import torch
import transformers
from handlers import HANDLERS
from test_own_handler import load, write

import grugkit as gk
from grugkit.decoding.probe import KVCache

LENGTH = gk.Profile(defaults={"max_new_tokens": 4})
LONG = [{"input": "word " * 40}]


def sweep(model, space=(), rows=({"input": "Hi"},), **options):
    return gk.sweep(model, list(rows), space or [], metric=tiny.letters, holdout=0, progress=False, **options)


def test_none_switches_a_parameter_off_and_asks_for_no_other_way_to_decode(model):
    greedy = model.generate("Hi")
    assert model.generate("Hi", temperature=None, seed=1) == greedy
    assert (
        model.with_profile(model.profile.replace(defaults={"max_new_tokens": 8, "temperature": None})).generate("Hi")
        == greedy
    )
    assert sweep(model, {"temperature": [None, 0.7]}).outputs["do_sample"].tolist() == [False, True]
    sampling = sweep(model, {"num_beams": [None]}, baseline={"temperature": 0.7})
    assert sampling.table["do_sample"].tolist() == [True]


def short_encoder(kind):
    sizes = {**tiny.IDS, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = transformers.AutoConfig.for_model(kind, **sizes, max_position_embeddings=32)
    decoder = transformers.BertConfig(**sizes, max_position_embeddings=512)
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    built = transformers.EncoderDecoderModel(config)
    built.generation_config.update(decoder_start_token_id=tiny.BOS, pad_token_id=tiny.PAD, eos_token_id=tiny.EOS)
    return built


def led():
    sizes = {name: value for name, value in tiny.BART.items() if name != "max_position_embeddings"}
    config = transformers.LEDConfig(**sizes, max_encoder_position_embeddings=32, attention_window=8)
    return transformers.LEDForConditionalGeneration(config)


def mpt():
    return transformers.MptForCausalLM(
        transformers.MptConfig(**tiny.IDS, d_model=32, n_heads=4, n_layers=1, max_seq_len=36)
    )


@pytest.mark.parametrize(
    ("build", "room"),
    [(led, 32), (mpt, 32), (lambda: short_encoder("bert"), 32), (lambda: short_encoder("roberta"), 31)],
)
@pytest.mark.filterwarnings("ignore:.*are empty")
def test_an_input_is_shortened_to_whichever_limit_the_model_has(build, room):
    torch.manual_seed(0)
    model = gk.load((build().eval(), tiny.tokenizer(chat=None)), LENGTH.replace(shorten="end"))
    with pytest.warns(UserWarning, match="had to be shortened"):
        output = sweep(model, rows=LONG).outputs["output"][0]
    ids = model.tokenizer(model.prompt(LONG[0]["input"]).removeprefix("<bos>"))["input_ids"]
    assert len(ids) == room
    assert output == model.tokenizer.decode(tiny.generate(model.model, ids, max_new_tokens=4), skip_special_tokens=True)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"target_modules": ["q_proj"]},
    ],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_with_added_tokens_loads_with_its_tokenizer(llama, options):
    words = tiny.tokenizer()
    words.add_tokens(["<fact>", "<claim>"])
    base = transformers.AutoModelForCausalLM.from_pretrained(llama)
    base.resize_token_embeddings(len(words), mean_resizing=False)
    if "embed_tokens" in options["target_modules"]:  # peft then saves no head
        base.lm_head.weight.data[-2:] = base.lm_head.weight.data[:-2].mean(0)
    adapted = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **options)).eval()
    adapted.save_pretrained("adapter")
    words.save_pretrained("adapter")

    model = gk.load("adapter", LENGTH.replace(chat=False), device="cpu")
    tokens = tiny.generate(adapted, words("<claim>Hi")["input_ids"], max_new_tokens=4)
    expected = words.decode(tokens, skip_special_tokens=True)
    results = sweep(model, rows=[{"input": "<claim>Hi"}])
    assert results.outputs["output"][0] == expected
    assert load(results.export("adapter", handler="plain"))({"inputs": "<claim>Hi"}) == [{"generated_text": expected}]


@pytest.mark.parametrize(
    ("config", "name"), [(peft.PromptTuningConfig, "PROMPT_TUNING"), (peft.PrefixTuningConfig, "PREFIX_TUNING")]
)
def test_an_adapter_with_virtual_tokens_is_refused_by_name(llama, config, name):
    base = transformers.AutoModelForCausalLM.from_pretrained(llama)
    adapted = peft.get_peft_model(base, config(task_type="CAUSAL_LM", num_virtual_tokens=2))
    adapted.save_pretrained("adapter")
    for source in ("adapter", (adapted, tiny.tokenizer())):
        with pytest.raises(ValueError, match=f"{name} adapter.*gk.load_handler"):
            gk.load(source)


def test_a_failed_trial_is_told_with_the_way_that_the_model_ran_instead(monkeypatch):
    def fail(*args, **keywords):
        raise RuntimeError("no such kernel")

    expected = sweep(gk.load((tiny.model(), tiny.tokenizer()), LENGTH))
    assert "trials" not in expected.work
    monkeypatch.setattr(KVCache, "__init__", fail)
    results = sweep(gk.load((tiny.model(), tiny.tokenizer()), LENGTH))
    (told,) = results.work["trials"]
    assert "on the tree, with a cache for each sequence, since" in told and "no such kernel" in told
    assert told in gk.Results.open().notes and results.outputs.equals(expected.outputs)


def test_a_model_that_passes_no_trial_is_said_to_run_through_generate():
    built = tiny.model()
    built.lm_head.register_forward_hook(lambda module, args, logits: logits + torch.randn_like(logits))
    results = sweep(gk.load((built, tiny.tokenizer()), LENGTH))
    assert any("through plain generate, since" in note and "other logits" in note for note in results.notes)
    assert results.work["generate"] == 1


@pytest.mark.parametrize("packages", ["dist-packages", "site-packages"])
def test_installed_packages_are_not_the_handlers_own_code(packages, monkeypatch, tmp_path):
    folder = tmp_path / "lib" / packages
    folder.mkdir(parents=True)
    name = f"counter_in_{packages[:4]}"
    (folder / f"{name}.py").write_text("class Counter:\n    calls = []\n")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    source = f"import sys\nsys.path.append({str(folder)!r})\nimport {name}\ncounter = {name}.Counter()\n"
    source += HANDLERS["clean"].replace("        parameters =", "        counter.calls.append(1)\n        parameters =")
    gk.load_handler(write("counting", source)).generate("Hi")
    assert sys.modules.pop(name).Counter.calls  # the handler's own modules and lists are put back after a request


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_handler_in_16_bits_without_a_holdout_gets_the_note_or_the_served_text(dtype, examples):
    loading = f"    def __init__(self, path):\n        super().__init__(path)\n        self.model.to(torch.{dtype})\n"
    source = HANDLERS["clean"] + loading
    folder = write("half", source)
    model, handler = gk.load_handler(folder), load(folder)
    assert "16-bit rounding" in str(sweep(model, rows=examples[:8]).verdict)
    served = sweep(model, rows=examples[:8], as_served=True)
    assert served.outputs["output"].tolist() == [
        handler({"inputs": row["input"]})[0]["generated_text"] for row in examples[:8]
    ]
    assert served.work["tree"] == 0 and "16-bit" not in str(served.verdict)


@pytest.mark.parametrize(("given", "argument"), [("[data['inputs']]", ""), ("[data['inputs']]", ", batch_size=2")])
def test_a_list_for_a_pipeline_is_named_as_the_cause(given, argument):
    source = HANDLERS["pipeline"].replace(
        'self.pipe(data["inputs"], **typed(data))', f"self.pipe({given}{argument}, **typed(data))[0]"
    )
    results = sweep(gk.load_handler(write("listing", source)), baseline={"temperature": 0.7})
    assert list(results.work["reasons"]) == [
        "the handler passes a list to a pipeline, whose data loader uses up the seed"
    ]


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("self.tokenizer.encode_plus('a')", "Call the tokenizer itself"),
        ("self.tokenizer.batch_encode_plus(['a'])", "Call the tokenizer itself"),
        ("self.model.generate(self.tokenizer.apply_chat_template(TURNS, return_tensors='pt'))", "return_dict=False"),
        ("from transformers import AutoModelWithLMHead", "Replace the name"),
    ],
)
def test_a_handler_for_transformers_4_gets_the_true_cause(line, remedy):
    source = (
        f"TURNS = [{{'role': 'user', 'content': 'a'}}]\nclass EndpointHandler(Base):\n def __call__(self, data): {line}"
    )
    with pytest.raises(ValueError, match=f"needs transformers 4.*{remedy}") as raised:
        gk.load_handler(write("old", source))
    assert "form=" not in str(raised.value)


def test_the_tree_runs_without_transformers_private_word_on_caches(model, monkeypatch):
    expected = model.generate("Hi")
    monkeypatch.delattr(transformers.GenerationMixin, "_supports_default_dynamic_cache")
    results = sweep(model)
    assert results.work["tree"] == 1 and results.outputs["output"][0] == expected
