"""The modules of `serving/` as one `handler.py`, with nothing changed but their import lines."""

import ast
from pathlib import Path

from ... import serving

OPENING = '''"""Serve a model on Hugging Face Inference Endpoints, as `handler_config.json` describes.

This is the code that grugkit measured through. To change its behaviour, edit the config. It needs only torch and
transformers (4.51 or later), and peft for adapters.
"""
'''


def handler_source() -> str:
    return joined(OPENING, [Path(serving.__file__).with_name(f"{name}.py") for name in serving.MODULES])


def joined(opening: str, files: list[Path]) -> str:
    imports, parts = set(), []
    for file in files:
        text, name = file.read_text(encoding="utf-8"), file.stem
        module = ast.parse(text)
        heads = [node for node in module.body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in heads:
            if not getattr(node, "level", 0):
                start = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
                imports |= {f"{start}import {ast.unparse(alias)}" for alias in node.names}
        body = "\n".join(text.split("\n")[heads[-1].end_lineno :]).strip()
        parts.append(f"# {f' {name}':->100}\n# {ast.get_docstring(module)}\n\n{body}\n")
    return "\n".join(
        [opening, *sorted(imports, key=lambda line: (line.startswith("from"), line)), "\n", "\n\n".join(parts)]
    )
