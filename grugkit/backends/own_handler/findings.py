"""The faults of a handler, each shown by a request."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from ...profiles.parameters import as_ids
from ...serving.handler import Setting
from ...serving.handler_features.lengths import SAME_LENGTH
from .. import request_formats
from .probing import ASKED, PROBES, WRITTEN, ProbedHandler, active

LONGEST_PROBE = 140_000  # tokens
EARLIER = "Where do otters sleep"


class Finding(NamedTuple):
    kind: str
    title: str
    evidence: str
    fix: str

    def __str__(self) -> str:
        return f"{self.title}. {self.evidence} Fix: {self.fix}"


def find(probed: ProbedHandler) -> list[Finding]:
    """Run every check. Gives each kind of fault once, with its first evidence."""
    checks: list[Callable[[ProbedHandler], Iterator[Finding]]] = [_no_parameters, _echo, _crashes]
    if not probed.is_opaque:
        usable = _working_forms(probed)
        checks += [partial(check, usable=usable) for check in (_doubled_bos, _lost_tail, _dropped_turns, _no_end)]
        checks += [_false_as_true, _inactive_temperature, _discarded_defaults, _leaking_parameters]
        checks += [_ignored_seed, _unstated]
    found: dict[str, Finding] = {}
    for check in checks:
        for finding in check(probed):
            found.setdefault(finding.kind, finding)
    return list(found.values())


def _no_parameters(probed: ProbedHandler) -> Iterator[Finding]:
    if not probed.request_names:
        yield Finding(
            "ignores_parameters",
            "The request's parameters are ignored",
            f"None of the {len(PROBES)} usual parameters had an effect, so no client can set one.",
            'lay data.get("parameters") over the defaults, and pass the result to generate.',
        )


def _echo(probed: ProbedHandler) -> Iterator[Finding]:
    text = request_formats.follow(probed.first.reply, probed.field)
    if ASKED in text:
        yield Finding(
            "echoed_prompt",
            "The reply echoes the prompt",
            f"For the input {ASKED!r}, {request_formats.spell(probed.field)} began "
            f"{text[: text.index(ASKED) + len(ASKED)][-120:]!r}.",
            "decode only output[0, input_ids.shape[1]:], or give a pipeline return_full_text=False.",
        )


def _working_forms(probed: ProbedHandler) -> list[Any]:
    """Every usual request form whose input reaches a prompt, since handlers often build each one's apart."""
    usable = []
    for form in (probed.form, probed.chat_form, *request_formats.TEXT_FORMS, *request_formats.CHAT_FORMS):
        if form and form not in usable:
            prompt = _prompt(probed, ASKED, form)
            if ASKED in prompt and f"'{ASKED}'" not in prompt:
                usable.append(form)
    return usable


def _prompt(probed: ProbedHandler, given: Any, form: Any) -> str:
    calls = probed.probe(probed.probe_body(given, form), real_step=False).calls
    if len(calls) != len(probed.first.calls):
        return ""
    return probed.text_of(calls[probed.main_call])


def _doubled_bos(probed: ProbedHandler, usable: list[Any]) -> Iterator[Finding]:
    bos = probed.tokenizer.bos_token_id
    for form in usable:
        for call in probed.probe(probed.body(form=form), real_step=False).calls:
            if call.ids[:2] == (bos, bos):
                yield Finding(
                    "doubled_bos",
                    "The prompt has a doubled BOS token",
                    f"For {form}, it begins with the ids {list(call.ids[:4])}: the template writes "
                    f"{probed.tokenizer.bos_token!r} and the tokenizer adds another.",
                    "tokenize the rendered prompt with add_special_tokens=False.",
                )


def _lost_tail(probed: ProbedHandler, usable: list[Any]) -> Iterator[Finding]:
    context = getattr(probed.model.config.get_text_config(decoder=True), "max_position_embeddings", None) or 4096
    words = min(context, LONGEST_PROBE) + 64
    for form in usable:
        tail = _prompt(probed, ASKED, form).rpartition(ASKED)[2]
        if not tail.strip():
            continue
        text = _prompt(probed, "word " * words + ASKED, form)
        if text and not text.endswith(tail.lstrip()):
            yield Finding(
                "lost_tail",
                "Truncating a long input cuts off the template's tail",
                f"For {form}, a short prompt ends {tail[-60:]!r}. With {words:,} words it ended {text[-30:]!r}.",
                "shorten the input before it goes into the template, instead of truncating the finished prompt.",
            )


def _dropped_turns(probed: ProbedHandler, usable: list[Any]) -> Iterator[Finding]:
    turns = [("user", EARLIER), ("assistant", WRITTEN), ("user", ASKED)]
    for form in usable:
        placeholders = request_formats.placeholders(form)
        if "messages" not in placeholders or "input" in placeholders:
            continue
        prompt = _prompt(probed, [{"role": role, "content": text} for role, text in turns], form)
        lost = [text for _, text in turns if text not in prompt]
        if ASKED in prompt and lost:
            yield Finding(
                "dropped_turns",
                "Turns of a conversation never reach the model",
                f"For {form} with three turns, the prompt lacked {' and '.join(map(repr, lost))}.",
                "render all of the messages, as tokenizer.apply_chat_template does.",
            )


def _no_end(probed: ProbedHandler, usable: list[Any]) -> Iterator[Finding]:
    call = probed.first.calls[probed.main_call]
    tokenizer = probed.tokenizer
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
        return
    for form in usable:
        prompt = _prompt(probed, ASKED, form)
        after = tokenizer.encode(prompt.rpartition(ASKED)[2], add_special_tokens=False)
        special = [token for token in after if token in tokenizer.added_tokens_decoder]
        marker = tokenizer.decode(special[:1])
        if re.search(r"end|eot", marker, re.I) and "header" not in marker and special[0] not in ends:
            yield Finding(
                "runs_past_the_end",
                "Generation runs past the template's end marker",
                f"The template closes a turn with {marker!r} (id {special[0]}), and generate stops only at {ends}.",
                f"add {special[0]} to eos_token_id.",
            )


def _ignored_seed(probed: ProbedHandler) -> Iterator[Finding]:
    exchanges = [probed.probe(probed.body(parameters={"seed": seed}), real_step=False) for seed in (11, 12)]
    seeds = {exchange.calls[probed.main_call].seed for exchange in exchanges if exchange.calls}
    if len(seeds) == 1 and None not in seeds and "seed" in probed.looked_up_names():
        yield Finding(
            "ignored_seed",
            "A request's seed is read, and has no effect",
            "With seed=11 and with seed=12, generate met the same random numbers.",
            "call torch.manual_seed(seed) just before generate.",
        )


def _unstated(probed: ProbedHandler) -> Iterator[Finding]:
    unstated = probed.unstated()
    if unstated:
        yield Finding(
            "version_dependent_defaults",
            "The defaults depend on the transformers version",
            f"It leaves {', '.join(unstated)} to its pipeline, which is greedy with 20 new tokens under "
            "transformers 4.51.3, and samples at temperature 0.7 with 256 under 5.",
            "pass them to the pipeline; an export pins them too.",
        )


def _false_as_true(probed: ProbedHandler) -> Iterator[Finding]:
    def samples(value: Any) -> bool:
        return bool((probed.effective_setting({"do_sample": value}) or {}).get("do_sample"))

    def echoes(value: Any) -> bool:
        return ASKED in repr(probed.probe(probed.body(parameters={"return_full_text": value}), real_step=False).reply)

    for name, is_on in (("do_sample", samples), ("return_full_text", echoes)):
        if is_on("False") and not is_on(False):
            yield Finding(
                "false_as_true",
                f'The string "False" is taken as true for {name}',
                f'?{name}=False arrives as text, since the endpoint converts only "false", and it switched that on.',
                'read switches with str(value).lower() in ("true", "1").',
            )


def _crashes(probed: ProbedHandler) -> Iterator[Finding]:
    honoured = {alias: PROBES[name] for name, alias in probed.request_names.items()}
    nulls = [probed.body(parameters={alias: None}) for alias in honoured]
    if probed.parameter_path == ("parameters",):
        nulls.insert(0, {**probed.body(), "parameters": None})
    yield from _crash(probed, "null", nulls, 'use data.get("parameters") or {}, and drop the values that are None.')

    strings = []
    for alias, (values, needs) in honoured.items():
        if isinstance(values[0], float):  # the endpoint converts whole numbers
            others = {name: value for name, value in needs.items() if name in honoured}
            strings.append(probed.body(parameters={**others, alias: str(values[0])}))
    fix = "convert it with float(): a fraction in a query string, as in ?temperature=0.5, arrives as text."
    yield from _crash(probed, "string", strings, fix)


def _crash(probed: ProbedHandler, kind: str, requests: list[Any], fix: str) -> Iterator[Finding]:
    for exchange in map(probed.probe, requests):
        if exchange.failure:
            evidence = f"{exchange.request} gave {exchange.failure}.".replace("..", ".")
            yield Finding(f"crash_on_{kind}", f"A {kind} parameter crashes the handler", evidence, fix)
            return


def _inactive_temperature(probed: ProbedHandler) -> Iterator[Finding]:
    call = probed.first.calls[probed.main_call]
    own = call.keywords.get("temperature", None if call.from_pipeline else call.passed.get("temperature"))
    parameters: Setting = {"temperature": 0.83}
    if "do_sample" in probed.request_names:
        parameters["do_sample"] = True
    seen = probed.effective_setting(parameters)
    if own not in (None, 0, 1) and not probed.defaults["do_sample"]:
        evidence = f"generate gets temperature={own} with do_sample off, so it decodes without sampling."
    elif "temperature" in probed.request_names and seen and not seen["do_sample"]:
        evidence = "A request's temperature reaches generate, but nothing turns do_sample on."
    else:
        return
    yield Finding(
        "inactive_temperature",
        "The temperature is inactive",
        evidence,
        "pass do_sample=temperature > 0, or remove the temperature.",
    )


def _independent_parameter(probed: ProbedHandler) -> str | None:
    """A parameter that the handler honours, and that implies no other."""
    names = ("repetition_penalty", "no_repeat_ngram_size", "max_new_tokens", "top_p")
    return next((name for name in names if name in probed.request_names), None)


def _asking_for(probed: ProbedHandler, name: str) -> Setting:
    return {probed.request_names.get(name, name): PROBES[name].values[0]}


def _discarded_defaults(probed: ProbedHandler) -> Iterator[Finding]:
    first = _independent_parameter(probed)
    if not first:
        return
    before = probed.defaults
    for name in dict.fromkeys((first, "max_new_tokens")):  # two, in case the first was its only default
        parameters = _asking_for(probed, name)
        after = probed.effective_setting(parameters) or before
        others = [other for other in before if other not in (name, SAME_LENGTH.get(name))]
        lost = [other for other in others if active(before).get(other) != active(after).get(other)]
        if lost:
            yield Finding(
                "discarded_defaults",
                "One parameter discards the other defaults",
                f"With only {parameters} in the request, these defaults were lost: "
                f"{', '.join(f'{n}={before[n]}' for n in lost)}.",
                "merge them: {**DEFAULTS, **parameters}.",
            )
            return


def _leaking_parameters(probed: ProbedHandler) -> Iterator[Finding]:
    name = _independent_parameter(probed)
    if not name:
        return
    parameters = _asking_for(probed, name)
    with probed.snapshot.restoring():
        probed.probe(probed.body(parameters=parameters), real_step=False, restore=False)
        after = probed.effective_setting(None) or probed.defaults
    if after.get(name) != probed.defaults.get(name):
        yield Finding(
            "leaking_parameters",
            "One request's parameters leak into later requests",
            f"After a request with {parameters}, one without parameters ran with {name}={after.get(name)}.",
            "change a copy of the defaults, not the defaults themselves.",
        )
