"""Reading tool calls, in the formats that models write them.

A syntax's markers are often special tokens, which a reply drops. So each syntax is also read without them.
"""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from ..serving.handler_features.words import composed
from .structured import OPENING, UNREAD, Untyped, parse, same

ToolCall = list[Any]  # name and arguments; one that cannot be read holds UNREAD
BROKEN: ToolCall = [UNREAD, UNREAD]
START = re.compile(
    r"<function=(?P<tagged>[^>\n]+)>"  # Llama 3.1, and Qwen3.5 with a tag for each argument
    r'|<(?:｜DSML｜)?invoke name="(?P<invoke>[^"\n]+)">'  # DeepSeek V3.2 and MiniMax
    r"|function(?:<｜tool▁sep｜>)?(?P<fenced>[\w.-]+)\n```json\s*"  # DeepSeek V3 and R1
    r"|(?<![\w.-])(?P<deepseek>(?!function<)[\w.-]+)<｜tool▁sep｜>\s*"
    r"|functions\.(?P<kimi>[\w.-]+):\d+\s*(?:<\|tool_call_argument_begin\|>)?\s*"
    r"|(?:<tool_call>|(?<![\w.-])(?=[\w.-]+\s*<arg_key>))(?P<glm>[\w.-]+)\s*(?=<arg_key>|</tool_call>)"
    r"|call:(?P<gemma>[\w.-]+)(?=\{)"
    r"|to=functions\.(?P<harmony>[\w.-]+)[^{]{0,80}"
    r"|\[TOOL_CALLS\](?P<mistral>[\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?\s*"
    r"|(?<![\w`-])(?P<bare>[\w-]+)(?:\[ARGS\]\s*)?(?=\{\s*[\"}])"  # Mistral's without its markers
    r"|(?P<python>\[\s*(?=[\w.]+\()|\A\s*(?:<\|python_\w+\|>)?(?=[\w.]+\(.*\)\s*\Z))"
    rf"|(?P<json>{OPENING.pattern})",
    re.S,
)
MARKER = re.compile(
    r"<\|?tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|<start_function_call>|<｜tool▁call▁begin｜>|<\|tool_call_begin\|>"
)
ANY_MARKER = re.compile(r"<[^<>\s]*(?:(?:tool|function)[_▁]?(?:call|use)|invoke|arg_key|START_ACTION)", re.I)
NAMED = re.compile(r"""\{\s*["']?(?:name|tool_name|tool_call_id|function|tool_calls|arguments|parameters)["']?\s*:""")
XML_ARGUMENT = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.S)
INVOKE_END = re.compile(r"</(?:｜DSML｜)?invoke>")
INVOKE_ARGUMENT = re.compile(r'<(?:｜DSML｜)?parameter name="([^"]+)"[^>]*>(.*?)</(?:｜DSML｜)?parameter>', re.S)
GLM_ARGUMENT = re.compile(r"\s*<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*", re.S)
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


def tool_calls(text: str) -> list[ToolCall]:
    """Each call in a text, and each failed attempt at one."""
    text = composed(text)
    position = 0
    calls: list[ToolCall] = []
    while start := START.search(text, position):
        try:
            found, end = _read(text, start)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return [*calls, BROKEN]
        calls += found
        position = max(end, start.start() + 1)
    has_marker_without_call = len(MARKER.findall(text)) > len(calls)
    is_broken_json = not calls and NAMED.search(text) and parse(text) is UNREAD
    is_unknown_syntax = not calls and ANY_MARKER.search(text)
    if has_marker_without_call or is_broken_json or is_unknown_syntax:
        calls.append(BROKEN)
    return calls


def _read(text: str, start: re.Match[str]) -> tuple[list[ToolCall], int]:
    """The calls that begin at `start`, and where they end."""
    syntax = str(start.lastgroup)
    at = start.end()
    name = start[syntax].strip()
    if syntax == "python":
        return _python(text, at, listed=name.startswith("["))
    if syntax == "gemma":
        arguments, end = _gemma(text, at, "}")
        return [[name, arguments]], end
    if syntax == "tagged":
        end = text.index("</function>", at)
        body = text[at:end]
        if XML_ARGUMENT.sub("", body).strip():  # it holds JSON, not tags
            return [[name, parse(body)]], end
        return [[name, {key.strip(): Untyped(value) for key, value in XML_ARGUMENT.findall(body)}]], end
    if syntax == "invoke":
        closing = INVOKE_END.search(text, at)
        if not closing:
            raise ValueError("an open tag")
        pairs = INVOKE_ARGUMENT.findall(text, at, closing.start())
        return [[name, {key: Untyped(value) for key, value in pairs}]], closing.end()
    if syntax == "glm":
        return _glm(name, text, at)
    try:
        value, end = json.JSONDecoder().raw_decode(text, start.start() if syntax == "json" else at)
    except json.JSONDecodeError as error:
        if syntax != "json" or NAMED.search(text, start.start(), error.pos + 1):
            raise
        return [], error.pos
    is_whole_call = syntax == "bare" and "name" in value and value.keys() & {"arguments", "parameters"}
    if syntax == "json" or is_whole_call:
        return list(_calls_in(value)), end
    return [[name, value]], end


def _glm(name: str, text: str, at: int) -> tuple[list[ToolCall], int]:
    arguments = {}
    while argument := GLM_ARGUMENT.match(text, at):
        arguments[argument[1].strip()] = Untyped(argument[2])
        at = argument.end()
    if text.startswith("<arg_", at):
        raise ValueError("an open tag")
    return [[name, arguments]], at


def _calls_in(value: Any) -> Iterator[ToolCall]:
    if isinstance(value, dict) and "tool_name" in value:  # Command's
        value = {"name": value["tool_name"], "arguments": value.get("parameters", {})}
    if isinstance(value, list):
        for item in value:
            yield from _calls_in(item)
    elif isinstance(value, dict) and isinstance(value.get("name"), str):
        given = next((value[key] for key in ("arguments", "parameters", "args", "input") if key in value), None)
        if given is None:  # they may stand beside the name
            given = {key: item for key, item in value.items() if key not in ("name", "id", "type") and item is not None}
        if isinstance(given, str):
            given = parse(given or "{}")
        yield [value["name"], given]
    elif isinstance(value, dict):
        yield from _calls_in(next((value[k] for k in ("function", "tool_calls", "function_call") if k in value), None))


def _python(text: str, at: int, listed: bool) -> tuple[list[ToolCall], int]:
    """`[add(n=1), ...]`, or one call that is the whole text. Nothing is run."""
    if listed:
        ends = [at + found.end() for found in re.finditer(r"\)[\s,]*\]", text[at:])][:50]
        candidates = {end: f"[{text[at:end]}" for end in ends}
    else:
        candidates = {len(text): f"[{text[at:]}]"}
    for end, code in candidates.items():
        try:
            nodes = ast.parse(code, mode="eval").body.elts  # type: ignore[attr-defined]
        except SyntaxError:  # the bracket lay inside a string or an argument
            continue
        if not all(isinstance(node, ast.Call) for node in nodes):
            break
        return [_python_call(node) for node in nodes], end
    raise ValueError("no list of calls")


def _python_call(node: ast.Call) -> ToolCall:
    arguments: dict[Any, Any] = dict(enumerate(map(_python_value, node.args)))
    arguments |= {keyword.arg: _python_value(keyword.value) for keyword in node.keywords}
    return [ast.unparse(node.func), arguments]


def _python_value(node: ast.expr) -> Any:
    if isinstance(node, ast.Name) and parse(node.id) is not UNREAD:  # true, false or null
        return parse(node.id)
    return json.loads(json.dumps(ast.literal_eval(node)))


def _gemma(text: str, at: int, within: str) -> tuple[Any, int]:
    """One value and its end, in JSON with bare keys whose quotes are special tokens.

    Without those, a text runs up to the next key. `within` is the bracket that will close what holds the value.
    """
    quoted = GEMMA_TEXT.match(text, at)
    if quoted:
        return quoted[2], quoted.end()
    at = _skip(" ", text, at)
    if text.startswith('"', at):
        return json.JSONDecoder().raw_decode(text, at)
    if text.startswith("{", at):
        return _gemma_object(text, at + 1)
    if text.startswith("[", at):
        return _gemma_list(text, at + 1)
    bare = GEMMA_BARE[within].match(text, at)
    if not bare:
        raise ValueError("an open brace")
    return Untyped(bare[0].strip()), bare.end()


def _gemma_object(text: str, at: int) -> tuple[dict[str, Any], int]:
    items = {}
    while not text.startswith("}", at):
        key = GEMMA_KEY.match(text, at)
        if not key:
            raise ValueError("an open brace")
        items[key[1]], end = _gemma(text, key.end(), "}")
        at = _skip(",", text, end)
    return items, at + 1


def _gemma_list(text: str, at: int) -> tuple[list[Any], int]:
    items = []
    while not text.startswith("]", at):
        if at >= len(text):
            raise ValueError("an open bracket")
        item, end = _gemma(text, at, "]")
        items.append(item)
        at = _skip(",", text, end)
    return items, at + 1


def _skip(character: str, text: str, at: int) -> int:
    return at + 1 if text.startswith(character, at) else at
