"""The plain handler: a short `handler.py` that is written for one profile, and checked against the sweep.

`facts` finds out what the model's files settle, `source` renders the code with the parts that `copying` takes from
`serving/`, `config` writes what that code reads, `proof` runs it without weights, and `pull_request` writes TUNING.md.
"""

from pathlib import Path
from typing import Any

from ...evidence.run import Run
from ...serving.parameters import Setting
from .config import plain_config
from .facts import Refusal, find_facts
from .proof import prove
from .source import handler_source


def stage(run: Run, setting: Setting, config: dict[str, Any], staged: Path, folder: Path | None) -> dict[str, Any]:
    """Put the plain handler in the place of the full one in `staged`. It takes the full config, and returns its own.

    `folder` is the export's, if that holds the model.
    """
    try:
        facts = find_facts(run, config["profile"], staged, folder)
        config = plain_config(run, config, facts)
        source = handler_source(config, facts)
        prove(run, setting, source, config, facts)
    except Refusal as cause:
        raise ValueError(
            f"a plain handler would not serve what was measured: {cause}. Nothing was written. "
            'Export with handler="full" (--handler full).'
        ) from None
    (staged / "handler.py").write_text(source, encoding="utf-8")
    return config
