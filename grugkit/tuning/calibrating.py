"""Fitting the linear map of `calibrate`, from the choices' log-likelihoods to the right choice.

It starts from batch calibration (Zhou et al., 2023), which takes from each choice its mean over the inputs. A
multinomial logistic regression moves away from that as far as the examples bear out, so a choice that has no example
can still win.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, special

from ..common.fingerprints import unit_interval
from ..examples.sameness import Example
from ..metrics.labels import label_key

Map = dict[str, Any]  # the choices, a row of weights for each, and a bias for each
FOLDS = 5
DIGITS = 4  # decimals of the numbers that an export holds
# The variances of the Gaussian priors, on standardised log-likelihoods.
SLOPE_VARIANCE = 25.0
WEIGHT_VARIANCE = 1.0
BIAS_VARIANCE = 1.0


class NothingToLearn(ValueError):
    """No example has one of the choices as its answer."""


class Calibration(NamedTuple):
    served: Map  # fitted on all the examples
    without_fold: list[Map]
    loss: float  # the mean cross-entropy of the examples, each under the map that has not seen it

    def for_tuning_example(self, example: Example) -> Map:
        """A map that has seen neither the example nor its group."""
        return self.without_fold[fold_of(example)]


def fold_of(example: Example) -> int:
    return int(FOLDS * unit_interval("calibrate", example.group))


def calibrate(choices: list[str], examples: Sequence[Example], scores: Sequence[Sequence[float]]) -> Calibration:
    """Fit the maps to each example's log-likelihoods of the choices. One whose answer is no choice is unused."""
    keys = [label_key(choice) for choice in choices]
    accepted = [{label_key(text) for text in example.columns["references"]} for example in examples]
    is_right = np.array([[key in own for key in keys] for own in accepted], float).reshape(-1, len(choices))
    usable = is_right.any(axis=1)
    if not usable.any():
        raise NothingToLearn("calibrate learns from tuning examples whose reference is one of the choices, and none is")
    targets = is_right[usable] / is_right[usable].sum(axis=1, keepdims=True)
    centred = np.array(scores)[usable]
    centred -= centred.mean(axis=1, keepdims=True)
    folds = np.array([fold_of(example) for example in examples])[usable]

    fits = [_fit(centred[folds != fold], targets[folds != fold]) for fold in range(FOLDS)]
    unseen = np.array([fits[fold][0] @ row + fits[fold][1] for fold, row in zip(folds, centred, strict=True)])
    sharpness = _sharpness(unseen, targets)

    def as_map(weights: np.ndarray, bias: np.ndarray) -> Map:
        weights, bias = (np.round(sharpness * each, DIGITS).tolist() for each in (weights, bias))
        return {"choices": choices, "weights": weights, "bias": bias}

    loss = -(targets * special.log_softmax(sharpness * unseen, axis=1)).sum() / len(targets)
    return Calibration(as_map(*_fit(centred, targets)), [as_map(*fit) for fit in fits], loss)


def _fit(centred: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights [choices, choices] and the bias [choices], from arrays of [examples, choices]."""
    size = centred.shape[1]
    if not len(centred):
        return np.eye(size), np.zeros(size)
    mean = centred.mean(axis=0)
    scale = (centred - mean).std() or 1.0
    features = (centred - mean) / scale
    variances = np.array([SLOPE_VARIANCE, *[BIAS_VARIANCE] * size, *[WEIGHT_VARIANCE / np.sqrt(size)] * size**2])

    def unpacked(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return values[0] * np.eye(size) + values[1 + size :].reshape(size, size), values[1 : 1 + size]

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = unpacked(values)
        log_probabilities = special.log_softmax(features @ weights.T + bias, axis=1)
        errors = np.exp(log_probabilities) - targets
        by_weight = errors.T @ features
        gradient = np.concatenate([[by_weight.trace()], errors.sum(axis=0), by_weight.ravel()])
        return -(targets * log_probabilities).sum() + (values**2 / variances).sum() / 2, gradient + values / variances

    found = optimize.minimize(loss_and_gradient, np.zeros(len(variances)), jac=True, method="L-BFGS-B")
    weights, bias = unpacked(found.x)
    return weights / scale, bias - weights @ mean / scale


def _sharpness(logits: np.ndarray, targets: np.ndarray) -> float:
    """Temperature scaling on logits of examples that their map has not seen. It changes confidences, and no answer."""

    def loss(log_factor: float) -> float:
        return -(targets * special.log_softmax(np.exp(log_factor) * logits, axis=1)).sum() + 2 * log_factor**2

    return float(np.exp(optimize.minimize_scalar(loss, bounds=(-3, 1), method="bounded").x))
