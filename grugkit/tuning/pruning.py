"""Changes that `tune` skips, because the run so far shows that they cannot pay."""

from ..evidence.run import Run
from ..serving.handler import Setting
from ..space import OUTPUT_CONSTRAINTS, PROMPT_AXES
from .servable import name_of


def why_pointless(run: Run, start: int, change: Setting, values: Setting) -> str | None:
    """Why not to try `values`, which is the setting numbered `start` with this change. None if it is worth a try."""
    rows = [row for row in run.rows if row["setting"] == start]
    reasons = any(row.get("think") for row in rows)
    if run.settings[start].get("calibrate") and not change.keys() & {*PROMPT_AXES, "choices", "do_sample"}:
        return "the leader is calibrated, which generates nothing."
    if values["num_beams"] > 1 and any(values.get(name) for name in OUTPUT_CONSTRAINTS):
        return "constrained beam search falls back to generate, which is slow."
    if change.get("thinking_budget") and rows and not reasons:
        return "the baseline does not reason."
    is_costly = change.get("thinking_budget") or name_of(change) in ("instructions", "calibration")
    if is_costly and rows and leader_is_perfect(run):
        return "the leader is right on every tuning example."
    if reasons and change.get("stop_strings"):
        return "they would end the reasoning too."
    if reasons and change.get("num_beams", 1) > 1:
        return "beam search over the reasoning is slow."
    is_shorter = change.get("max_new_tokens", 0) < run.settings[start].get("max_new_tokens", 0)
    if change.keys() == {"max_new_tokens"} and is_shorter:
        if reasons:
            return "a shorter one would cut the reasoning off."
        if all(row["new_tokens"] <= change["max_new_tokens"] for row in rows):
            return "a shorter one would change no output."
    return None


def leader_is_perfect(run: Run) -> bool:
    metric = run.metrics[0]
    leader = run.table.iloc[0]
    return metric.is_a_share and metric.sign * leader[metric.name] == 1 and leader.get("meets", True)
