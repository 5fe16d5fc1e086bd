"""A PEFT adapter on top of the base weights."""

from typing import Any

from .base_weights import hub_token
from .quantization import import_bitsandbytes


def with_adapter(model: Any, name: str, entry: dict[str, Any]) -> Any:
    """Load an adapter onto the model. `name` is its folder or Hub id, and `entry` the config's `model`."""
    import_bitsandbytes()
    import peft

    options = {"revision": entry.get("revision"), "token": hub_token()}
    embeddings = model.get_input_embeddings()
    place = next(path for path, module in model.named_modules() if module is embeddings).rpartition(".")[2]
    for key, tensor in peft.load_peft_weights(name, device="cpu", **options).items():
        is_saved = key.endswith((f".{place}.weight", f".{place}.base_layer.weight", ".lm_head.weight"))
        if is_saved and len(tensor) != embeddings.num_embeddings:  # it was trained with added tokens
            known = embeddings.num_embeddings
            embeddings = model.resize_token_embeddings(len(tensor), mean_resizing=False)
            for layer in (embeddings, model.get_output_embeddings()):  # rows that it lacks would otherwise be random
                layer.weight.data[known:] = layer.weight.data[:known].mean(0)
    adapted = peft.PeftModel.from_pretrained(model, name, **options)
    if entry.get("quantized"):  # merging would round the adapter into these weights
        return adapted.get_base_model().eval()
    return adapted.merge_and_unload().eval()
