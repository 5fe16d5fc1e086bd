"""A PEFT adapter on top of the base weights."""

from typing import Any

from ..core import PARTS
from .base_weights import BaseWeights, hub_token
from .quantize import import_bitsandbytes


class Adapter(BaseWeights):
    serves = {"an adapter"}

    def from_pretrained(self, what: str, source: str, **options: Any) -> Any:
        loaded = super().from_pretrained(what, source, **options)
        if what != "model" or not self.facts["loading"]["adapter"]:
            return loaded
        is_quantised = self.facts["loading"]["quantised"]
        return with_adapter(loaded, source, is_quantised, revision=self.tuned.get("revision"), token=hub_token()).eval()


def with_adapter(model: Any, name: str, is_quantised: bool, **options: Any) -> Any:
    """The model with a PEFT adapter applied."""
    import_bitsandbytes()
    import peft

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
    if is_quantised:  # merging would round the adapter into these weights
        return adapted.get_base_model()
    return adapted.merge_and_unload()


PARTS.append(Adapter)
