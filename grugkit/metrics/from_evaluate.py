"""An `evaluate` metric as a function of one example."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

ERROR_RATES = {"wer", "cer", "ter", "character", "charcut_mt", "perplexity", "mse", "mae", "mape", "smape", "toxicity"}
# A corpus has n-grams of every order. One short text has not, and would score 0 for it.
FOR_ONE_EXAMPLE = {"sacrebleu": {"use_effective_order": True}}


def load(name: str) -> Any:
    import evaluate

    return evaluate.load(name)


class Evaluated:
    def __init__(self, module: Any, key: str | None, options: Mapping[str, Any]) -> None:
        self.module = module
        self.key = key
        self.options = {**FOR_ONE_EXAMPLE.get(getattr(module, "name", ""), {}), **options}
        features = getattr(module, "features", None) or {"predictions": None, "references": None}
        forms = features if isinstance(features, list) else [features]
        self.needs_references = "references" in forms[0]
        self.takes_several = any(hasattr(form.get("references"), "feature") for form in forms)
        self.text_column = next((name for name in forms[0] if name != "references"), "predictions")

    def scores(self, prediction: str, example: Mapping[str, Any]) -> list[float]:
        """One score, or one per reference if the metric takes them singly."""
        if not self.needs_references:
            return [self._compute(prediction)]
        if self.takes_several:
            return [self._compute(prediction, references=[example["references"]])]
        return [self._compute(prediction, references=[reference]) for reference in example["references"]]

    def _compute(self, prediction: str, **references: Any) -> float:
        result = self.module.compute(**{self.text_column: [prediction]}, **references, **self.options)
        if not isinstance(result, Mapping):
            return result
        values = {
            key: value[0] if isinstance(value, list) and len(value) == 1 else value for key, value in result.items()
        }
        numbers = [key for key, value in values.items() if isinstance(value, Real)]
        usual = [key for key in (getattr(self.module, "name", None), "score") if key in numbers]
        key = self.key
        if not key and usual:
            key = usual[0]
        if not key and len(numbers) == 1:
            key = numbers[0]
        if key not in numbers:
            raise ValueError(f"it returns {', '.join(numbers)}; choose one with gk.Metric(metric, key=...)")
        return values[key]
