"""From measured times to a tuning: the figures that best explain them, and the winners."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ccl.algorithms import catalog
from ccl.algorithms.cost import Figures, LinkFigures
from ccl.algorithms.model import Model
from ccl.algorithms.topology import Topology
from ccl.algorithms.tuning_file import Rule

Timings = Mapping[tuple[str, int], Mapping[str, float]]
"""Microseconds by algorithm, for each collective and size of its whole buffer."""

_N_ITERATIONS = 12
_PROBE = 0.05  # These three are changes in the logarithm of a figure.
_LONGEST_STEP = 1.5
_SETTLED_STEP = 0.01
_PRIOR_WEIGHT = 0.02  # Against the mean error: a figure that hardly shows stays near its default.
_WORTH_A_RULE = 1.05  # A smaller gain is as likely to be noise.


def predict(timings: Timings, topology: Topology, figures: Figures) -> Timings:
    """The model's time for everything that was measured."""
    model = Model(topology, figures)
    return {
        (collective, nbytes): {
            name: model.estimate_exactly(catalog.find(collective, name, "fit"), nbytes).time_us
            for name in times_us
        }
        for (collective, nbytes), times_us in timings.items()
    }


def log_errors(timings: Timings, topology: Topology, figures: Figures) -> NDArray[np.float64]:
    """The logarithm of the model's time over the measured one, for each."""
    predicted = predict(timings, topology, figures)
    return np.log([predicted[cell][n] / us for cell in timings for n, us in timings[cell].items()])


def fit_figures(timings: Timings, topology: Topology) -> Figures:
    """Least squares on relative errors, by Gauss and Newton's method, from the defaults.

    So these are the figures of whole calls, with the engine's work and the caches in them.
    """
    default = Figures()
    start = np.log(
        [*default.shm, *default.tcp, *default.network, default.copy_gb_s, default.switch_us]
    )

    def residuals(point: NDArray[np.float64]) -> NDArray[np.float64]:
        errors = log_errors(timings, topology, _figures(np.exp(point).tolist()))
        return np.concatenate([errors / math.sqrt(len(errors)), _PRIOR_WEIGHT * (point - start)])

    point, here = start, residuals(start)
    for _ in range(_N_ITERATIONS):
        slopes = [
            (residuals(point + probe) - here) / _PROBE for probe in _PROBE * np.eye(len(point))
        ]
        step = np.linalg.lstsq(np.transpose(slopes), -here)[0].clip(-_LONGEST_STEP, _LONGEST_STEP)
        while abs(step).max() > _SETTLED_STEP:
            if (there := residuals(point + step)) @ there < here @ here:
                break
            step /= 2
        else:
            break
        point, here = point + step, there
    return _figures([float(f"{figure:.3g}") for figure in np.exp(point)])


def find_rules(timings: Timings) -> dict[str, tuple[Rule, ...]]:
    """The fastest algorithms, changing half-way between the sizes that were measured."""
    rules = {}
    for collective, cells in itertools.groupby(sorted(timings), key=lambda cell: cell[0]):
        found: list[Rule] = []
        smaller = 0
        for _, nbytes in cells:
            times_us = timings[collective, nbytes]
            best = min(times_us, key=times_us.__getitem__)
            if not found:
                found.append(Rule(None, best))
            elif times_us[found[-1].algorithm] > _WORTH_A_RULE * times_us[best]:
                found[-1] = found[-1]._replace(max_bytes=math.isqrt(smaller * nbytes))
                found.append(Rule(None, best))
            smaller = nbytes
        rules[collective] = tuple(found)
    return rules


def _figures(numbers: Sequence[float]) -> Figures:
    shm, tcp, network = (LinkFigures(*numbers[first : first + 2]) for first in (0, 2, 4))
    return Figures(shm, tcp, network, copy_gb_s=numbers[6], switch_us=numbers[7])
