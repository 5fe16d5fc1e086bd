"""Tool calls, in the forms that models write them.

A form's markers are often special tokens, which a reply drops. So each form is also read without them.
"""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from .structured import OPENING, UNREAD, Untyped, parse, same
from .text import composed

Call = list[Any]  # name and arguments; one that cannot be read holds UNREAD
BROKEN: Call = [UNREAD, UNREAD]
START = re.compile(
    r"<function=(?P<tagged>[^>\n]+)>"  # Llama 3.1, and Qwen3.5 with a tag for each argument
    r"|call:(?P<gemma>[\w.-]+)(?=\{)"
    r"|to=functions\.(?P<harmony>[\w.-]+)[^{]{0,80}"
    r"|\[TOOL_CALLS\](?P<mistral>[\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?\s*"
    r"|(?<![\w`-])(?P<bare>[\w-]+)(?:\[ARGS\]\s*)?(?=\{\s*[\"}])"  # Mistral's without its markers
    r"|(?P<python>\[\s*(?=[\w.]+\()|\A\s*(?:<\|python_\w+\|>)?(?=[\w.]+\(.*\)\s*\Z))"
    rf"|(?P<json>{OPENING.pattern})",
    re.S,
)
MARKER = re.compile(r"<\|?tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|<start_function_call>")
NAMED = re.compile(r"""\{\s*["']?(?:name|function|tool_calls|arguments|parameters)["']?\s*:""")
XML_ARGUMENT = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.S)
GEMMA_KEY = re.compile(r'\s*(?:<\|"\|>|")?([\w.$-]+)(?:<\|"\|>|")?\s*:')
GEMMA_TEXT = re.compile(r'\s*(<\|"\|>|<escape>)(.*?)\1\s*', re.S)
GEMMA_BARE = {"}": re.compile(r".*?(?=, ?[^\W\d][\w.$-]*:|\})", re.S), "]": re.compile(r"[^,\]]*")}


def tool_call_match(prediction: str, reference: str) -> float:
    """1 for the same calls in any order. A reference in plain words asks for no call at all."""
    predicted, expected = tool_calls(prediction), tool_calls(reference)
    if any(UNREAD in call for call in expected) or (not expected and re.match(r"\s*(\[\s*)?\{", reference)):
        raise ValueError(
            f'the reference {reference!r:.80} looks like a call, and cannot be read; write it as {{"name": ..., '
            '"arguments": {...}}'
        )
    for call in expected:
        match = next((index for index, other in enumerate(predicted) if same(other, call)), None)
        if match is None:
            return 0.0
        del predicted[match]
    return float(not predicted)


def tool_calls(text: str) -> list[Call]:
    """Each call in a text, and each failed attempt at one."""
    text, position = composed(text), 0
    calls: list[Call] = []
    while start := START.search(text, position):
        try:
            found, end = _read(text, start)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return [*calls, BROKEN]
        calls, position = calls + found, max(end, start.start() + 1)
    unmet = len(MARKER.findall(text)) > len(calls) or (not calls and NAMED.search(text) and parse(text) is UNREAD)
    return [*calls, BROKEN] if unmet else calls


def _read(text: str, start: re.Match[str]) -> tuple[list[Call], int]:
    """The calls that begin at `start`, and where they end."""
    form, at = str(start.lastgroup), start.end()
    name = start[form].strip()
    if form == "python":
        return _python(text, at, listed=name.startswith("["))
    if form == "gemma":
        arguments, end = _gemma(text, at, "}")
        return [[name, arguments]], end
    if form == "tagged":
        body = text[at : (end := text.index("</function>", at))]
        tagged = {key.strip(): Untyped(value) for key, value in XML_ARGUMENT.findall(body)}
        return [[name, parse(body) if XML_ARGUMENT.sub("", body).strip() else tagged]], end
    try:
        value, end = json.JSONDecoder().raw_decode(text, start.start() if form == "json" else at)
    except json.JSONDecodeError as error:
        if form != "json" or NAMED.search(text, start.start(), error.pos + 1):
            raise
        return [], error.pos
    whole = form == "bare" and "name" in value and value.keys() & {"arguments", "parameters"}
    return list(_calls_in(value)) if form == "json" or whole else [[name, value]], end


def _calls_in(value: Any) -> Iterator[Call]:
    if isinstance(value, list):
        for item in value:
            yield from _calls_in(item)
    elif isinstance(value, dict) and isinstance(value.get("name"), str):
        given = next((value[key] for key in ("arguments", "parameters", "args", "input") if key in value), None)
        if given is None:  # they may stand beside the name
            given = {key: item for key, item in value.items() if key not in ("name", "id", "type") and item is not None}
        yield [value["name"], parse(given or "{}") if isinstance(given, str) else given]
    elif isinstance(value, dict):
        yield from _calls_in(next((value[k] for k in ("function", "tool_calls", "function_call") if k in value), None))


def _python(text: str, at: int, listed: bool) -> tuple[list[Call], int]:
    """`[add(n=1), ...]`, or one call that is the whole text. Nothing is run."""

    def plain(node: ast.expr) -> Any:
        word = parse(node.id) if isinstance(node, ast.Name) else UNREAD  # true, false or null
        return json.loads(json.dumps(ast.literal_eval(node))) if word is UNREAD else word

    ends = [at + found.end() for found in re.finditer(r"\)[\s,]*\]", text[at:])][:50] if listed else [len(text)]
    for end in ends:
        try:
            nodes = ast.parse("[" + text[at:end] + "]" * (not listed), mode="eval").body.elts  # type: ignore[attr-defined]
        except SyntaxError:  # the bracket lay inside a string or an argument
            continue
        if not all(isinstance(node, ast.Call) for node in nodes):
            break
        return [
            [
                ast.unparse(n.func),
                {**dict(enumerate(map(plain, n.args))), **{k.arg: plain(k.value) for k in n.keywords}},
            ]
            for n in nodes
        ], end
    raise ValueError("no list of calls")


def _gemma(text: str, at: int, within: str) -> tuple[Any, int]:
    """JSON with bare keys, whose quotes are special tokens. Without them a text runs up to the next key."""
    if quoted := GEMMA_TEXT.match(text, at):
        return quoted[2], quoted.end()
    at += text.startswith(" ", at)
    if text.startswith('"', at):
        return json.JSONDecoder().raw_decode(text, at)
    if not text.startswith(("{", "["), at):
        if not (bare := GEMMA_BARE[within].match(text, at)):
            raise ValueError("an open brace")
        return Untyped(bare[0].strip()), bare.end()
    closing, at = "}" if text[at] == "{" else "]", at + 1
    items: dict[Any, Any] = {}
    while not text.startswith(closing, at):
        key = GEMMA_KEY.match(text, at) if closing == "}" else None
        if at >= len(text) or (closing == "}" and not key):
            raise ValueError("an open bracket")
        items[key[1] if key else len(items)], end = _gemma(text, key.end() if key else at, closing)
        at = end + text.startswith(",", end)
    return items if closing == "}" else list(items.values()), at + 1
