"""The full handler: the modules of `serving/` as one `handler.py`, with nothing changed but their import lines."""

import ast
from pathlib import Path

from ... import serving

OPENING = '''"""Serve a model on Hugging Face Inference Endpoints, as `handler_config.json` describes.

This is the code that grugkit measured through. To change its behaviour, edit the config. It needs only torch and
transformers (4.51 or later), peft for adapters, llguidance for a JSON schema, and bitsandbytes to quantise.

A request goes from `EndpointHandler` to `Server.__call__`, which calls `parse_request`, `Prompter`, `run_generate` and
`Server.read` in turn. The sections of this file are:

{sections}
"""
'''


def handler_source() -> str:
    files = [Path(serving.__file__).with_name(f"{name}.py") for name in serving.MODULES]
    sections = [f"    {file.stem:13}{_docstring(file).splitlines()[0]}" for file in files]
    return joined(OPENING.format(sections="\n".join(sections)), files)


def joined(opening: str, files: list[Path]) -> str:
    """One module of several. Their imports of each other are dropped, and the rest go to the top."""
    imports = set()
    from_imports = set()
    sections = []
    for file in files:
        text = file.read_text(encoding="utf-8")
        module = ast.parse(text)
        statements = [node for node in module.body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in statements:
            names = [ast.unparse(alias) for alias in node.names]
            if isinstance(node, ast.Import):
                imports |= {f"import {name}" for name in names}
            elif not node.level:
                from_imports |= {f"from {node.module} import {name}" for name in names}
        body = "\n".join(text.split("\n")[statements[-1].end_lineno :]).strip()
        title = f" {file.stem}".rjust(100, "-")
        comment = "\n".join(f"# {line}".rstrip() for line in _docstring(file).splitlines())
        sections.append(f"# {title}\n{comment}\n\n{body}\n")
    return "\n".join([opening, *sorted(imports), *sorted(from_imports), "\n", "\n\n".join(sections)])


def _docstring(file: Path) -> str:
    return ast.get_docstring(ast.parse(file.read_bytes())) or ""
