"""Tiny random models of real architectures, and `generate` as the oracle. Imports nothing of grugkit."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<pad>", "<bos>", "<eos>", "<unk>", "<|user|>", "<|system|>", "<|assistant|>", "<|end|>"]
PAD, BOS, EOS, END = 0, 1, 2, 7
VOCABULARY = len(SPECIAL) + 256
CHAT = (
    "{{ bos_token }}{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
IDS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
DECODER = {
    **IDS,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.3,
    "tie_word_embeddings": False,
}
SEQ2SEQ = {**IDS, "d_model": 32, "decoder_start_token_id": PAD}
BART = {
    **SEQ2SEQ,
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 64),
    "init_std": 0.4,
    "max_position_embeddings": 256,
}
T5 = {**SEQ2SEQ, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "initializer_factor": 2.0}
WINDOWED = {"head_dim": 8, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
QWEN = {
    **DECODER,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
}
CONFIGS = {
    "gpt2": {
        **IDS,
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 1024,
        "initializer_range": 0.3,
        "tie_word_embeddings": False,
    },
    "gemma4_text": {
        **DECODER,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 8,
        "head_dim": 8,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
    "qwen3_5": {
        "text_config": QWEN,
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
        },
        "tie_word_embeddings": False,
    },
    "t5": T5,
    "bart": BART,
    "pegasus": BART,
    "qwen3": {**DECODER, "head_dim": 8},
    "gemma": {**DECODER, "head_dim": 8},
    "gemma2": {**DECODER, "head_dim": 8, "sliding_window": 8, "query_pre_attn_scalar": 8},
    "gemma3_text": {**DECODER, **WINDOWED, "query_pre_attn_scalar": 8},
    "gpt_oss": {**DECODER, **WINDOWED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": {**DECODER, "attention_multiplier": 0.5, "residual_multiplier": 0.7, "logits_scaling": 0.8},
    "granitemoehybrid": {
        **DECODER,
        **MAMBA,
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 4,
        "shared_intermediate_size": 32,
        "position_embedding_type": "rope",
    },
    "falcon_h1": {**DECODER, **MAMBA, "mamba_d_ssm": 64},
    "lfm2": {**DECODER, "layer_types": ["conv", "full_attention"]},
    "deepseek_v3": {
        **DECODER,
        **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim"), 8),
        "v_head_dim": 12,
        "num_key_value_heads": 4,
    },
    "llama4_text": {
        **DECODER,
        "head_dim": 8,
        "intermediate_size_mlp": 64,
        "num_local_experts": 2,
        "no_rope_layers": [1, 0],
    },
    "recurrent_gemma": {
        **DECODER,
        "num_hidden_layers": 3,
        "attention_window_size": 64,
        "final_w_init_variance_scale": 1.0,
    },
    "hrm_text": {**DECODER, "head_dim": 8, "num_key_value_heads": 4},
    "switch_transformers": {
        **T5,
        "num_decoder_layers": 2,
        "num_sparse_encoder_layers": 1,
        "num_sparse_decoder_layers": 1,
    },
    "nllb-moe": {**BART, "num_experts": 4, "encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "bloom": {**IDS, "hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.3},
}

# What lies on the second of two GPUs.
SECOND_GPU = {
    "llama": ["model.layers.1", "model.norm", "lm_head"],
    "gpt2": ["transformer.h.1", "transformer.ln_f", "lm_head"],
    "gemma4_text": ["model.layers.2", "model.layers.3", "model.norm", "lm_head"],
    "qwen3_5": ["model.language_model.layers.1", "model.language_model.norm", "lm_head"],
    "bart": ["model.decoder.layers.1"],
}


def tokenizer(chat=CHAT, size=VOCABULARY):
    """A token per byte. It adds BOS, as Llama's and Gemma's do."""
    words = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    words += [f"w{n}" for n in range(size - len(words))]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    core.add_special_tokens(SPECIAL)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<bos>",
        eos_token="<eos>",
        pad_token="<pad>",
        unk_token="<unk>",
        chat_template=chat,
    )


def model(kind="llama", seed=0, **changes):
    """A model that writes printable ASCII, so that equal text means equal tokens, and that does reach EOS."""
    torch.manual_seed(seed)
    config = hf.AutoConfig.for_model(kind, **{**CONFIGS.get(kind, DECODER), **changes})
    if config.is_encoder_decoder:
        built = hf.AutoModelForSeq2SeqLM.from_config(config)
    else:
        built = (hf.AutoModelForImageTextToText if kind == "qwen3_5" else hf.AutoModelForCausalLM).from_config(config)
    head = built.get_output_embeddings().weight.data
    head[len(SPECIAL) + 94 :] *= 0.05
    head[3:END] *= 0.05
    head[[EOS, END]] = head[10:40].std() * 1.5 * torch.randn(2, head.shape[1])
    built.generation_config.update(eos_token_id=[EOS, END], pad_token_id=PAD)
    if kind == "bart":
        built.generation_config.update(forced_bos_token_id=BOS, forced_eos_token_id=EOS)
    return built.eval()


def save(folder, kind="llama", seed=0, chat=CHAT, generation=None, **changes):
    built = model(kind, seed, **changes)
    built.generation_config.update(**(generation or {}))
    built.save_pretrained(folder)
    tokenizer(chat).save_pretrained(folder)
    return folder


def generate(built, ids, seed=None, **setting):
    """The new tokens of a plain `generate` call."""
    if seed is not None:
        torch.manual_seed(seed)
    ids = torch.tensor([ids], device=built._hf_hook.execution_device if built.device.type == "meta" else built.device)
    output = built.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **setting)
    return tuple(output[0, 1 if built.config.is_encoder_decoder else ids.shape[1] :].tolist())


def letters(prediction, example):
    """A graded metric that tells random texts apart."""
    return sum(map(str.isalpha, prediction)) / 8


def text_of(folder, prompt, seed=None, loader=hf.AutoModelForCausalLM, special=False, **setting):
    """What transformers alone makes of a finished prompt."""
    words, built = hf.AutoTokenizer.from_pretrained(folder), loader.from_pretrained(folder, dtype=torch.float32)
    tokens = generate(built, words(prompt, add_special_tokens=special)["input_ids"], seed, **setting)
    return words.decode(tokens, skip_special_tokens=True)


def scripted(built, words, text):
    """Make a model write `text`, whatever it is asked."""
    script, state = [*words(text, add_special_tokens=False)["input_ids"], EOS], {"step": 0}

    def force(_, args, keywords, output):
        ids = args[0] if args else keywords["input_ids"]
        state["step"] = 0 if ids.shape[1] > 1 else state["step"] + 1
        output.logits[:, -1, script[min(state["step"], len(script) - 1)]] += 1e4

    built.register_forward_hook(force, with_kwargs=True)
    return built, words
