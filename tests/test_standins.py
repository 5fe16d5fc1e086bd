"""A stand-in says what it is."""

import IPython
from IPython.terminal.interactiveshell import TerminalInteractiveShell

import grugkit as gk
from grugkit import standins


def test_a_stand_ins_verdict_never_says_to_deploy(llama, examples, echo, monkeypatch, capsys):
    monkeypatch.setitem(standins.STAND_INS, "grug", standins.StandIn(10**6, str(llama), 8, {"loader": None}))
    model = standins.load_or_stand_in("grug")
    for count, outcome in [(48, "better"), (12, "unclear")]:
        gk.sweep(model, examples[:count], {"max_new_tokens": [9]}, metric=lambda _, row: row["new_tokens"])
        verdict = gk.Results.open().verdict
        assert verdict.outcome == outcome and "stand-in only" in str(verdict) and "xport" not in str(verdict)
    gk.Results.open().export("out")
    assert "It serves the stand-in, so do not deploy it." in capsys.readouterr().err


def test_the_stand_ins_warning_is_text_in_terminal_ipython(monkeypatch, capsys):
    shell = object.__new__(TerminalInteractiveShell)  # starting one would take over this process's input and errors
    monkeypatch.setattr(IPython, "get_ipython", lambda: shell)
    standins._announce("Small.")
    printed = capsys.readouterr()
    assert "STAND-IN MODEL. Small." in printed.err
    assert "HTML" not in printed.out
