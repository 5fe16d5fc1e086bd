"""The code of the full handler. A sweep measures through these modules, and an export joins them into one file.

So they import only the standard library, torch, transformers (4.51 or later) with its huggingface_hub, and each other.
"""

# The order in the exported file. While a module is being loaded, it can use only the modules before it.
MODULES = (
    "endpoint",
    "penalties",
    "parameters",
    "profile",
    "checkpoint",
    "prompts",
    "requests",
    "replies",
    "jobs",
    "server",
)
