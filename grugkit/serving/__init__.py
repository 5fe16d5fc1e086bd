"""All that an exported handler is. A sweep measures through these modules, and an export joins them into one file.

So they import only the standard library, torch, transformers (4.51 or later) with its huggingface_hub, and names from
the modules before them.
"""

MODULES = ("penalties", "parameters", "profile", "checkpoint", "prompts", "requests", "jobs", "server", "endpoint")
