"""The faults of a handler, each shown by a request."""

import os
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from ...common import markup
from ...decoding import hardware
from ...serving.parameters import Setting
from ...serving.profile import Profile, Resolver
from . import forms
from .probing import ASKED, PROBES, OwnHandler, active

LONGEST_PROBE = 140_000  # tokens


class Finding(NamedTuple):
    kind: str
    title: str
    evidence: str
    fix: str

    def __str__(self) -> str:
        return f"{self.title}. {self.evidence} Fix: {self.fix}"


@dataclass(frozen=True, repr=False)
class Audit:
    defaults: Setting  # in effect when a request has no parameters, hidden ones included
    ignored: list[str]  # request parameters that have no effect
    findings: list[Finding]
    form: Any
    field: str
    notes: list[str]

    def _facts(self) -> dict[str, str]:
        return {
            "Request": f"{self.form}, answered in {self.field}",
            "Defaults": ", ".join(f"{name}={value}" for name, value in self.defaults.items()) or "none were seen",
            "Ignored parameters": ", ".join(self.ignored) or "none",
            **({"Note": " ".join(self.notes)} if self.notes else {}),
            "Findings": str(len(self.findings) or "none"),
        }

    def __repr__(self) -> str:
        lines = [textwrap.fill(f"{name}: {text}", 100, subsequent_indent="  ") for name, text in self._facts().items()]
        for number, finding in enumerate(self.findings, 1):
            parts = (
                textwrap.fill(text, 100, initial_indent="   ", subsequent_indent="   ")
                for text in (finding.evidence, f"Fix: {finding.fix}")
            )
            lines += ["", f"{number}. {finding.title}", *parts]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        facts = "".join(markup.paragraph(text, lead=f"{name}:") for name, text in self._facts().items())
        table = pd.DataFrame([finding[1:] for finding in self.findings], columns=["finding", "evidence", "fix"])
        return facts + (markup.table(table) if self.findings else "")


def audit(folder: str | os.PathLike, *, form: Any = None, field: str | None = None) -> Audit:
    """Load a folder's `handler.py` as the endpoint does, and probe it. This runs its code."""
    report = _report(OwnHandler(folder, form, field))
    hardware.release_memory()
    return report


def _report(probed: OwnHandler) -> Audit:
    watched = (
        _doubled_bos,
        _lost_tail,
        _false_as_true,
        _inactive_temperature,
        _discarded_defaults,
        _leaking_parameters,
    )
    checks = (_no_parameters, _echo, _crashes, *(() if probed.opaque else watched))
    findings = [finding for check in checks for finding in check(probed)]
    if probed.opaque:
        defaults = probed.defaults
        notes = [
            "It makes no call of generate, so only its replies and the parameters that it looks up could be checked."
        ]
    else:
        defaults = Resolver(Profile(defaults=probed.defaults), {}, seq2seq=False).setting({})
        notes = [f"It calls generate {len(probed.first.calls)} times a request."] * (len(probed.first.calls) > 1)
    return Audit(defaults, probed.ignored, findings, probed.form, forms.spell(probed.field), notes)


def _no_parameters(probed: OwnHandler) -> Iterator[Finding]:
    if not probed.wire_names:
        yield Finding(
            "ignores_parameters",
            "The request's parameters are ignored",
            f"None of the {len(PROBES)} usual parameters had an effect, so the handler cannot be swept.",
            'lay data.get("parameters") over the defaults, and pass the result to generate.',
        )


def _echo(probed: OwnHandler) -> Iterator[Finding]:
    text = forms.follow(probed.first.reply, probed.field)
    if ASKED in text:
        yield Finding(
            "echoed_prompt",
            "The reply echoes the prompt",
            f"For the input {ASKED!r}, {forms.spell(probed.field)} began "
            f"{text[: text.index(ASKED) + len(ASKED)][-120:]!r}.",
            "decode only output[0, input_ids.shape[1]:], or give a pipeline return_full_text=False.",
        )


def _doubled_bos(probed: OwnHandler) -> Iterator[Finding]:
    chat = probed.probe(probed.body(form=probed.chat_form), really=False).calls if probed.chat_form else []
    bos = probed.tokenizer.bos_token_id
    if call := next((call for call in [*probed.first.calls, *chat] if call.ids[:2] == (bos, bos)), None):
        yield Finding(
            "doubled_bos",
            "The prompt has a doubled BOS token",
            f"It begins with the ids {list(call.ids[:4])}: the template writes {probed.tokenizer.bos_token!r} and "
            "the tokenizer adds another.",
            "tokenize the rendered prompt with add_special_tokens=False.",
        )


def _lost_tail(probed: OwnHandler) -> Iterator[Finding]:
    _, found, tail = probed.text_of(probed.first.calls[probed.main]).rpartition(ASKED)
    context = getattr(probed.model.config.get_text_config(decoder=True), "max_position_embeddings", None) or 4096
    words = min(context, LONGEST_PROBE) + 64
    calls = probed.probe(probed.body("word " * words + ASKED), really=False).calls if found and tail.strip() else []
    if len(calls) == len(probed.first.calls) and not (text := probed.text_of(calls[probed.main])).endswith(
        tail.lstrip()
    ):
        yield Finding(
            "lost_tail",
            "Truncating a long input cuts off the template's tail",
            f"A short prompt ends {tail[-60:]!r}. With {words:,} words it was cut to "
            f"{len(calls[probed.main].ids):,} tokens, and ended {text[-30:]!r}.",
            "shorten the input before it goes into the template, instead of truncating the finished prompt.",
        )


def _false_as_true(probed: OwnHandler) -> Iterator[Finding]:
    def samples(value: Any) -> bool:
        return bool((probed.reaching({"do_sample": value}) or {}).get("do_sample"))

    def echoes(value: Any) -> bool:
        return ASKED in repr(probed.probe(probed.body(parameters={"return_full_text": value}), really=False).reply)

    for name, is_on in (("do_sample", samples), ("return_full_text", echoes)):
        if is_on("false") and not is_on(False):
            yield Finding(
                "false_as_true",
                f'The string "false" is taken as true for {name}',
                f'{name}="false", which is what ?{name}=false sends, switched it on.',
                'read switches with str(value).lower() in ("true", "1").',
            )


def _crashes(probed: OwnHandler) -> Iterator[Finding]:
    honoured = {wire: PROBES[name] for name, wire in probed.wire_names.items()}
    nulls = [probed.body(parameters={wire: None}) for wire in honoured]
    if probed.home == ("parameters",):
        nulls.insert(0, {**probed.body(), "parameters": None})
    strings = [
        probed.body(parameters={**{n: v for n, v in needs.items() if n in honoured}, wire: str(values[0])})
        for wire, (values, needs) in honoured.items()
        if not isinstance(values[0], bool)
    ]
    for kind, requests, fix in (
        ("null", nulls, 'use data.get("parameters") or {}, and drop the values that are None.'),
        ("string", strings, "convert each value with int() or float(): parameters in a query string arrive as text."),
    ):
        if failed := next((exchange for exchange in map(probed.probe, requests) if exchange.failure), None):
            yield Finding(
                f"crash_on_{kind}",
                f"A {kind} parameter crashes the handler",
                f"{failed.request} gave {failed.failure}.".replace("..", "."),
                fix,
            )


def _inactive_temperature(probed: OwnHandler) -> Iterator[Finding]:
    call = probed.first.calls[probed.main]
    own = call.keywords.get("temperature", None if call.from_pipeline else call.passed.get("temperature"))
    warmed = probed.reaching({"temperature": 0.83, **({"do_sample": True} if "do_sample" in probed.wire_names else {})})
    if own not in (None, 0, 1) and not probed.defaults["do_sample"]:
        evidence = f"generate gets temperature={own} with do_sample off, so it decodes without sampling."
    elif "temperature" in probed.wire_names and warmed and not warmed["do_sample"]:
        evidence = "A request's temperature reaches generate, but nothing turns do_sample on."
    else:
        return
    yield Finding(
        "inactive_temperature",
        "The temperature is inactive",
        evidence,
        "pass do_sample=temperature > 0, or remove the temperature.",
    )


def _one_change(probed: OwnHandler) -> tuple[str, Setting] | None:
    """A parameter that implies no other, and a request for it."""
    name = next(
        (
            n
            for n in ("repetition_penalty", "no_repeat_ngram_size", "max_new_tokens", "top_p")
            if n in probed.wire_names
        ),
        None,
    )
    return (name, {probed.wire_names[name]: PROBES[name][0][0]}) if name else None


def _discarded_defaults(probed: OwnHandler) -> Iterator[Finding]:
    if not (change := _one_change(probed)):
        return
    for name in dict.fromkeys((change[0], "max_new_tokens")):  # two, in case the first was its only default
        parameters = {probed.wire_names.get(name, name): PROBES[name][0][0]}
        before, after = probed.defaults, probed.reaching(parameters) or probed.defaults
        besides = {name, "max_length"} if name == "max_new_tokens" else {name}
        if lost := [n for n in before if n not in besides and active(before).get(n) != active(after).get(n)]:
            yield Finding(
                "discarded_defaults",
                "One parameter discards the other defaults",
                f"With only {parameters} in the request, these defaults were lost: "
                f"{', '.join(f'{n}={before[n]}' for n in lost)}.",
                "merge them: {**DEFAULTS, **parameters}.",
            )
            return


def _leaking_parameters(probed: OwnHandler) -> Iterator[Finding]:
    if not (change := _one_change(probed)):
        return
    name, parameters = change
    with probed.snapshot.restoring():
        probed.probe(probed.body(parameters=parameters), really=False, restore=False)
        after = probed.reaching(None) or probed.defaults
    if after.get(name) != probed.defaults.get(name):
        yield Finding(
            "leaking_parameters",
            "One request's parameters leak into later requests",
            f"After a request with {parameters}, one without parameters ran with {name}={after.get(name)}.",
            "change a copy of the defaults, not the defaults themselves.",
        )
