"""Several modules as one file, with nothing changed but their import lines."""

import ast
import functools
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path


def with_their_imports(files: Iterable[Path]) -> list[Path]:
    """These files, each after the modules of grugkit that it imports."""
    ordered: list[Path] = []
    for file in files:
        imported = [_file_of(node, file) for node in _imports(file) if isinstance(node, ast.ImportFrom) and node.level]
        ordered += [*with_their_imports(imported), file]
    return list(dict.fromkeys(ordered))


def joined(files: list[Path], docstring: str) -> str:
    """Imports of other packages go to the top. A module's docstring becomes its heading, unless it opens the file."""
    imports: dict[tuple[bool, str], set[str]] = defaultdict(set)
    sections = []
    for file in files:
        statements = _imports(file)
        for node in statements:
            if isinstance(node, ast.Import):
                imports[False, ast.unparse(node.names[0])] = set()
            elif not node.level:
                imports[True, str(node.module)] |= {alias.name for alias in node.names}
        text = file.read_text(encoding="utf-8")
        body = "\n".join(text.split("\n")[statements[-1].end_lineno :]).strip()
        if docstring_of(file) != docstring:
            gap = "\n" * (3 if body.startswith(("class ", "def ", "@")) else 2)
            body = f"# --- {file.stem}\n# {docstring_of(file).splitlines()[0]}{gap}{body}"
        sections.append(body)

    standard: list[str] = []
    others: list[str] = []
    for (has_names, module), names in sorted(imports.items()):
        lines = standard if module.partition(".")[0] in sys.stdlib_module_names else others
        lines.append(f"from {module} import {', '.join(sorted(names))}" if has_names else f"import {module}")
    return "\n\n".join([f'"""{docstring}"""', "\n".join(standard), "\n".join(others), "\n\n\n".join(sections)]) + "\n"


def docstring_of(file: Path) -> str:
    return ast.get_docstring(ast.parse(file.read_bytes())) or ""


@functools.cache
def _imports(file: Path) -> list[ast.Import | ast.ImportFrom]:
    return [node for node in ast.parse(file.read_bytes()).body if isinstance(node, ast.Import | ast.ImportFrom)]


def _file_of(node: ast.ImportFrom, importer: Path) -> Path:
    return importer.parents[node.level - 1].joinpath(*str(node.module).split(".")).with_suffix(".py")
