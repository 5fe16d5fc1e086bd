"""Models of real shapes with random weights, and examples for them, made without a network.

Random weights cost what real ones do, but they neither prefer any token nor stop. So the logits are sharpened, and EOS
is forced at places that depend on the token and its position, which `generate` and the tree see alike.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

PAD, EOS = 0, 1
SPREAD = 6.0  # of the logits. The best token then has about even odds at temperature 1.
IDS = {"pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": EOS}


class Shape(NamedTuple):
    kind: str
    config: dict[str, Any]
    gigabytes: float  # of weights in 16 bits
    quantize: str | None = None


def sizes(vocabulary: int, hidden: int, inner: int, layers: int, heads: int, key_heads: int, **more: Any) -> dict:
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    given = dict(zip(names, (vocabulary, hidden, inner, layers, heads), strict=True))
    return {**given, "num_key_value_heads": key_heads, "max_position_embeddings": 8192, **IDS, **more}


def gemma(layers: int, shared: int, window: int, head: int, per_layer: int, vocabulary: int) -> dict[str, Any]:
    return {
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * (layers // 5),
        "num_kv_shared_layers": shared,
        "sliding_window": window,
        "head_dim": head,
        "global_head_dim": 2 * head,
        "hidden_size_per_layer_input": per_layer,
        "vocab_size_per_layer_input": vocabulary,
        "use_double_wide_mlp": True,
        "tie_word_embeddings": False,
    }


def hybrid(layers: int, head: int, key_heads: int, value_heads: int) -> dict[str, Any]:
    return {
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "head_dim": 2 * head,
        "linear_key_head_dim": head,
        "linear_value_head_dim": head,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
    }


REAL = {
    "Llama 8B": Shape("llama", sizes(128_256, 4096, 14_336, 32, 32, 8), 16),
    "Gemma 4 E2B": Shape(
        "gemma4_text", sizes(262_144, 1536, 6144, 35, 8, 1, **gemma(35, 20, 512, 256, 256, 262_144)), 10
    ),
    "Qwen3.5 27B": Shape("qwen3_5_text", sizes(248_320, 5120, 17_408, 64, 24, 4, **hybrid(64, 128, 16, 48)), 54),
}
REAL["Llama 8B in 4 bits"] = REAL["Llama 8B"]._replace(quantize="4bit")
SMALL = {
    "Llama": Shape("llama", sizes(2048, 32, 64, 2, 4, 2), 0),
    "Gemma 4": Shape("gemma4_text", sizes(2048, 32, 32, 10, 2, 1, **gemma(10, 5, 16, 8, 8, 2048)), 0),
    "Qwen3.5": Shape("qwen3_5_text", sizes(2048, 32, 64, 4, 4, 2, **hybrid(4, 8, 2, 4)), 0),
    "Llama in 4 bits": Shape("llama", sizes(2048, 64, 64, 1, 4, 2), 0, "4bit"),
}


def tokenizer(size: int) -> Any:
    core = Tokenizer(models.WordLevel({"<pad>": PAD, "<eos>": EOS, **{f"w{n}": n for n in range(2, size)}}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")


def examples(count: int, shortest: int, longest: int) -> list[dict[str, str]]:
    """Prompts of varied length that open with the same instruction."""
    rng = np.random.default_rng(0)

    def words(length: int) -> str:
        return " ".join(f"w{token}" for token in rng.integers(2, 2000, length))

    opening = words(shortest // 4)
    lengths = rng.integers(shortest, longest + 1, count) - shortest // 4
    return [{"input": f"{opening} {words(length)}", "reference": words(24)} for length in lengths]


@torch.no_grad()
def build(shape: Shape, device: str, dtype: torch.dtype) -> tuple[Any, Any]:
    torch.manual_seed(0)
    with torch.device(device):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(shape.kind, **shape.config), dtype=dtype)
    spread = model.eval()(torch.arange(2, 34, device=device)[None]).logits.float().std()
    model.get_output_embeddings().weight.mul_(SPREAD / spread)
    return model, tokenizer(shape.config["vocab_size"])


def end_outputs(model: Any, mean: int | None = None, between: tuple[int, int] = (0, 0)) -> Any:
    """Make outputs end after `mean` tokens on average, or else evenly `between` two positions. Returns the hook."""

    def end(_: Any, arguments: Any, keywords: Any, output: Any) -> None:
        ids, keep = keywords.get("input_ids", *arguments or [None]), keywords.get("logits_to_keep", 0)
        positions = keywords["position_ids"].reshape(-1, *ids.shape)[0]
        kept = (ids * 7919 + positions * 104_729) % 1_000_003 * 31_337 % 1_000_003
        ends = (
            kept % mean == 0 if mean else (kept % (between[1] - positions).clamp(min=1) == 0) & (positions > between[0])
        )
        ends = (
            ends[:, slice(-keep, None)]
            if isinstance(keep, int)
            else ends.take_along_dim(torch.as_tensor(keep, device=ids.device).view(-1, output.logits.shape[1]), 1)
        )
        output.logits[..., EOS] = torch.where(ends, 10 * SPREAD, -10 * SPREAD)

    return model.register_forward_hook(end, with_kwargs=True)
