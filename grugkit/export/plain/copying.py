"""Copying definitions out of `serving/` as they stand, with all that they use."""

import ast
import functools
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ... import serving


class Definition(NamedTuple):
    source: str  # with the comment above it
    uses: set[str]
    is_constant: bool


class Copy(NamedTuple):
    imports: set[tuple[str, str | None]]  # a module, and a name if it is imported from that module
    code: str


def copy_of(names: Iterable[str]) -> Copy:
    """The modules of `serving/` are joined into one for the full handler, so a name means the same in all of them."""
    definitions, imports = _read_serving()
    needed: set[str] = set()
    waiting = set(names)
    while waiting:
        name = waiting.pop()
        needed.add(name)
        if name not in imports:
            waiting |= (definitions[name].uses & {*definitions, *imports}) - needed
    code = ""
    follows_constant = False
    for name, definition in definitions.items():
        if name in needed:
            code += "\n" if follows_constant and definition.is_constant else "\n\n\n"
            code += definition.source
            follows_constant = definition.is_constant
    return Copy({imports[name] for name in needed if name in imports}, code.strip())


def import_lines(imports: Iterable[tuple[str, str | None]]) -> str:
    """In the order of ruff's isort."""
    names = defaultdict(set)
    for module, name in imports:
        is_third_party = module.partition(".")[0] not in sys.stdlib_module_names
        names[is_third_party, name is not None, module].add(name)
    sections = defaultdict(list)
    for (is_third_party, has_names, module), imported in sorted(names.items()):
        line = f"import {module}"
        if has_names:
            line = f"from {module} import {', '.join(sorted(map(str, imported)))}"
        sections[is_third_party].append(line)
    return "\n\n".join("\n".join(lines) for lines in sections.values())


@functools.cache
def _read_serving() -> tuple[dict[str, Definition], dict[str, tuple[str, str | None]]]:
    definitions = {}
    imports: dict[str, tuple[str, str | None]] = {}
    for module in serving.MODULES:
        text = Path(serving.__file__).with_name(f"{module}.py").read_text(encoding="utf-8")
        lines = text.split("\n")
        start = 0
        for node in ast.parse(text).body:
            source = "\n".join(lines[start : node.end_lineno]).strip()
            start = node.end_lineno or start
            uses = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
            if isinstance(node, ast.Import):
                imports |= {alias.name.partition(".")[0]: (alias.name, None) for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imports |= {alias.name: (str(node.module), alias.name) for alias in node.names}
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                definitions[node.name] = Definition(source, uses, is_constant=False)
            elif isinstance(node, ast.Assign):
                definitions[ast.unparse(node.targets[0])] = Definition(source, uses, is_constant=True)
            elif isinstance(node, ast.AnnAssign):
                definitions[ast.unparse(node.target)] = Definition(source, uses, is_constant=True)
    return definitions, imports
