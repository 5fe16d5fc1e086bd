"""The code of the full handler. A sweep measures through these modules, and an export joins them into one file.

So they import only the standard library, torch, transformers (4.51 or later) with its huggingface_hub and regex,
and each other. llguidance is imported for a schema, and bitsandbytes to quantise.
"""

# The order in the exported file. While a module is being loaded, it can use only the modules before it.
MODULES = (
    "endpoint",
    "penalties",
    "parameters",
    "thinking",
    "precision",
    "profile",
    "checkpoint",
    "prompts",
    "requests",
    "replies",
    "constraints",
    "schemas",
    "jobs",
    "words",
    "answers",
    "numbers",
    "candidates",
    "server",
)
