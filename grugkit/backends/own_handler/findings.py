"""The faults of a handler, each shown by a request."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from ...serving.checkpoint import as_ids
from ...serving.parameters import Setting
from .. import forms
from .probing import ASKED, PROBES, WRITTEN, OwnHandler, active

LONGEST_PROBE = 140_000  # tokens
EARLIER = "Where do otters sleep"


class Finding(NamedTuple):
    kind: str
    title: str
    evidence: str
    fix: str

    def __str__(self) -> str:
        return f"{self.title}. {self.evidence} Fix: {self.fix}"


def find(probed: OwnHandler) -> list[Finding]:
    """Each kind once, with its first evidence."""
    usable = [] if probed.opaque else _working_forms(probed)
    prompts = tuple(partial(check, usable=usable) for check in (_doubled_bos, _lost_tail, _dropped_turns, _no_end))
    settings = (
        _false_as_true,
        _inactive_temperature,
        _discarded_defaults,
        _leaking_parameters,
        _ignored_seed,
        _unstated,
    )
    found: dict[str, Finding] = {}
    for check in (_no_parameters, _echo, _crashes, *(() if probed.opaque else prompts + settings)):
        for finding in check(probed):
            found.setdefault(finding.kind, finding)
    return list(found.values())


def _no_parameters(probed: OwnHandler) -> Iterator[Finding]:
    if not probed.wire_names:
        yield Finding(
            "ignores_parameters",
            "The request's parameters are ignored",
            f"None of the {len(PROBES)} usual parameters had an effect, so no client can set one.",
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


def _working_forms(probed: OwnHandler) -> list[Any]:
    """Every usual request form whose input reaches a prompt, since handlers often build each one's apart."""
    candidates = [probed.form, *filter(None, [probed.chat_form]), *forms.TEXT_FORMS, *forms.CHAT_FORMS]
    prompts = [(form, _prompt(probed, ASKED, form)) for n, form in enumerate(candidates) if form not in candidates[:n]]
    return [form for form, prompt in prompts if ASKED in prompt and f"'{ASKED}'" not in prompt]


def _prompt(probed: OwnHandler, given: Any, form: Any) -> str:
    calls = probed.probe(probed.asking(given, form), really=False).calls
    return probed.text_of(calls[probed.main]) if len(calls) == len(probed.first.calls) else ""


def _doubled_bos(probed: OwnHandler, usable: list[Any]) -> Iterator[Finding]:
    bos = probed.tokenizer.bos_token_id
    for form in usable:
        for call in probed.probe(probed.body(form=form), really=False).calls:
            if call.ids[:2] == (bos, bos):
                yield Finding(
                    "doubled_bos",
                    "The prompt has a doubled BOS token",
                    f"For {form}, it begins with the ids {list(call.ids[:4])}: the template writes "
                    f"{probed.tokenizer.bos_token!r} and the tokenizer adds another.",
                    "tokenize the rendered prompt with add_special_tokens=False.",
                )


def _lost_tail(probed: OwnHandler, usable: list[Any]) -> Iterator[Finding]:
    context = getattr(probed.model.config.get_text_config(decoder=True), "max_position_embeddings", None) or 4096
    words = min(context, LONGEST_PROBE) + 64
    for form in usable:
        tail = _prompt(probed, ASKED, form).rpartition(ASKED)[2]
        long = "word " * words + ASKED
        if tail.strip() and (text := _prompt(probed, long, form)) and not text.endswith(tail.lstrip()):
            yield Finding(
                "lost_tail",
                "Truncating a long input cuts off the template's tail",
                f"For {form}, a short prompt ends {tail[-60:]!r}. With {words:,} words it ended {text[-30:]!r}.",
                "shorten the input before it goes into the template, instead of truncating the finished prompt.",
            )


def _dropped_turns(probed: OwnHandler, usable: list[Any]) -> Iterator[Finding]:
    turns = [("user", EARLIER), ("assistant", WRITTEN), ("user", ASKED)]
    for form in (form for form in usable if "messages" in forms.placeholders(form)):
        both = "input" in forms.placeholders(form)
        prompt = "" if both else _prompt(probed, [{"role": role, "content": text} for role, text in turns], form)
        if ASKED in prompt and (lost := [text for _, text in turns if text not in prompt]):
            yield Finding(
                "dropped_turns",
                "Turns of a conversation never reach the model",
                f"For {form} with three turns, the prompt lacked {' and '.join(map(repr, lost))}.",
                "render all of the messages, as tokenizer.apply_chat_template does.",
            )


def _no_end(probed: OwnHandler, usable: list[Any]) -> Iterator[Finding]:
    call, words = probed.first.calls[probed.main], probed.tokenizer
    ends = as_ids(call.values.get("eos_token_id"))
    if call.keywords.get("stopping_criteria") or call.values.get("stop_strings"):
        return
    if not ends:
        yield Finding(
            "no_eos",
            "Nothing ends a reply but its length",
            "generate gets eos_token_id=None, so it always writes max_new_tokens.",
            "pass the tokenizer's eos_token_id, or leave the keyword out.",
        )
    for form in usable if ends else ():
        prompt = _prompt(probed, ASKED, form)
        after = words.encode(prompt.rpartition(ASKED)[2], add_special_tokens=False)
        special = [token for token in after if token in words.added_tokens_decoder]
        marker = words.decode(special[:1])
        if re.search(r"end|eot", marker, re.I) and "header" not in marker and special[0] not in ends:
            yield Finding(
                "runs_past_the_end",
                "Generation runs past the template's end marker",
                f"The template closes a turn with {marker!r} (id {special[0]}), and generate stops only at {ends}.",
                f"add {special[0]} to eos_token_id.",
            )


def _ignored_seed(probed: OwnHandler) -> Iterator[Finding]:
    exchanges = [probed.probe(probed.body(parameters={"seed": seed}), really=False) for seed in (11, 12)]
    seeds = {exchange.calls[probed.main].seed for exchange in exchanges if exchange.calls}
    if len(seeds) == 1 and None not in seeds and "seed" in probed.looks_up():
        yield Finding(
            "ignored_seed",
            "A request's seed is read, and has no effect",
            "With seed=11 and with seed=12, generate met the same random numbers.",
            "call torch.manual_seed(seed) just before generate.",
        )


def _unstated(probed: OwnHandler) -> Iterator[Finding]:
    if unstated := probed.unstated():
        yield Finding(
            "version_dependent_defaults",
            "The defaults depend on the transformers version",
            f"It leaves {', '.join(unstated)} to its pipeline, which is greedy with 20 new tokens under "
            "transformers 4.51.3, and samples at temperature 0.7 with 256 under 5.",
            "pass them to the pipeline; an export pins them too.",
        )


def _false_as_true(probed: OwnHandler) -> Iterator[Finding]:
    def samples(value: Any) -> bool:
        return bool((probed.reaching({"do_sample": value}) or {}).get("do_sample"))

    def echoes(value: Any) -> bool:
        return ASKED in repr(probed.probe(probed.body(parameters={"return_full_text": value}), really=False).reply)

    for name, is_on in (("do_sample", samples), ("return_full_text", echoes)):
        if is_on("False") and not is_on(False):
            yield Finding(
                "false_as_true",
                f'The string "False" is taken as true for {name}',
                f'?{name}=False arrives as text, since the endpoint converts only "false", and it switched that on.',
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
        if isinstance(values[0], float)  # the endpoint converts whole numbers
    ]
    for kind, requests, fix in (
        ("null", nulls, 'use data.get("parameters") or {}, and drop the values that are None.'),
        (
            "string",
            strings,
            "convert it with float(): a fraction in a query string, as in ?temperature=0.5, arrives as text.",
        ),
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
