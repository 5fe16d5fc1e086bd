"""A handler's real defaults and its faults, as a report."""

import os
import textwrap
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ...common import markup
from ...decoding import hardware
from ...profiles.profile import Profile
from ...profiles.resolver import Resolver
from ...serving.handler import Setting
from .. import request_formats
from .findings import Finding, find
from .probing import ProbedHandler


@dataclass(frozen=True, repr=False)
class Audit:
    defaults: Setting  # in effect when a request has no parameters, hidden ones included
    ignored: list[str]  # request parameters that have no effect
    findings: list[Finding]
    form: Any
    field: str
    notes: list[str]

    def _details(self) -> dict[str, str]:
        details = {
            "Request": f"{self.form}, answered in {self.field}",
            "Defaults": ", ".join(f"{name}={value}" for name, value in self.defaults.items()) or "none were seen",
            "Ignored parameters": ", ".join(self.ignored) or "none",
        }
        if self.notes:
            details["Note"] = " ".join(self.notes)
        details["Findings"] = str(len(self.findings) or "none")
        return details

    def __repr__(self) -> str:
        lines = [
            textwrap.fill(f"{name}: {text}", 100, subsequent_indent="  ") for name, text in self._details().items()
        ]
        for number, finding in enumerate(self.findings, 1):
            lines += ["", f"{number}. {finding.title}"]
            for text in (finding.evidence, f"Fix: {finding.fix}"):
                lines.append(textwrap.fill(text, 100, initial_indent="   ", subsequent_indent="   "))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        details = "".join(markup.paragraph(text, lead=f"{name}:") for name, text in self._details().items())
        if not self.findings:
            return details
        rows = [(finding.title, finding.evidence, finding.fix) for finding in self.findings]
        return details + markup.table(pd.DataFrame(rows, columns=["finding", "evidence", "fix"]))


def audit(folder: str | os.PathLike, *, form: Any = None, field: str | None = None) -> Audit:
    """Find out what a folder's `handler.py` really does, by sending it requests. This runs its code.

    Print the result to see the defaults that reach `generate`, the request parameters that have no effect, and each
    fault with its evidence and its fix. `form` and `field` are as for `gk.load_handler`.
    """
    report = _report(ProbedHandler(folder, form, field))
    hardware.release_memory()
    return report


def _report(probed: ProbedHandler) -> Audit:
    findings = find(probed)
    if probed.is_opaque:
        defaults = probed.defaults
        notes = [
            "It makes no call of generate, so only its replies and the parameters that it looks up could be checked."
        ]
    else:
        defaults = Resolver(Profile(defaults=probed.defaults), {}, seq2seq=False).setting({})
        notes = []
        if len(probed.first.calls) > 1:
            notes.append(f"It calls generate {len(probed.first.calls)} times a request.")
    return Audit(defaults, probed.ignored, findings, probed.form, request_formats.spell(probed.field), notes)
