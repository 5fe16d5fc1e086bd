"""Why a handler that works on its endpoint may not run here, and the way on."""

import re

import torch
import transformers

OLD = (
    "It needs transformers 4, as on the endpoint, and this is {version}. {change}; that also runs under 4.51.3. "
    "Or tune it where it runs, with gk.connect(url, kind='handler')."
)
CAUSES = {
    r"task (summarization|translation|text2text-generation)": OLD.replace(
        "{change}", "Replace the pipeline with AutoModelForSeq2SeqLM and its generate"
    ),
    r"load_in_[48]bit": OLD.replace(
        "{change}", "Pass quantization_config=BitsAndBytesConfig(...) in place of load_in_*bit"
    ),
}
NO_GPU = (
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|CUDA.{0,20}(not available|required)|(needs|requires) a GPU"
)


def explained(failure: str) -> str | None:
    for pattern, cause in CAUSES.items():
        if re.search(pattern, failure):
            return cause.format(version=transformers.__version__)
    if not torch.cuda.is_available() and re.search(NO_GPU, failure, re.I):
        return (
            "It needs a CUDA GPU, and there is none here. Run grugkit on a machine with one, or have the handler ask "
            "torch.cuda.is_available() first, or tune it where it runs, with gk.connect(url, kind='handler')."
        )
    return None
