"""A handler's real defaults and its faults, as a report."""

import os
import textwrap
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ...common import markup
from ...decoding import hardware
from ...serving.parameters import Setting
from ...serving.profile import Profile, Resolver
from .. import forms
from .findings import Finding, find
from .probing import OwnHandler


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
    findings = find(probed)
    if probed.opaque:
        defaults = probed.defaults
        notes = [
            "It makes no call of generate, so only its replies and the parameters that it looks up could be checked."
        ]
    else:
        defaults = Resolver(Profile(defaults=probed.defaults), {}, seq2seq=False).setting({})
        notes = [f"It calls generate {len(probed.first.calls)} times a request."] * (len(probed.first.calls) > 1)
    return Audit(defaults, probed.ignored, findings, probed.form, forms.spell(probed.field), notes)
