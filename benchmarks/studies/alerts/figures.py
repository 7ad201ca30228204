"""Monte Carlo estimates, with their standard errors and targets."""

from math import inf, sqrt
from statistics import fmean, stdev
from typing import NamedTuple


class Figure(NamedTuple):
    """A Monte Carlo estimate and its standard error."""

    value: float
    standard_error: float
    decimal_places: int = 1

    def __str__(self):
        if self.value == inf:
            return "never"
        return f"{self.value:,.{self.decimal_places}f} ± {self.standard_error:,.{self.decimal_places}f}"

    def format_with_target(self, minimum=-inf, maximum=inf):
        """Return the figure as text, with its target of `minimum` or `maximum` and whether that is met."""
        target = f"≤ {maximum:,}" if maximum < inf else f"≥ {minimum:,}"
        return f"{self} ({target}: {'met' if minimum <= self.value <= maximum else 'MISSED'})"


def estimate_percentage(results):
    """Return the mean of `results` as a percentage."""
    results = [float(result) for result in results]
    return Figure(100 * fmean(results), 100 * stdev(results) / sqrt(len(results)))


def estimate_any_slice(slice_count, per_slice):
    """Return the percentage for at least one of `slice_count` independent slices, given `per_slice`."""
    complement = 1 - per_slice.value / 100
    standard_error = per_slice.standard_error * slice_count * complement ** (slice_count - 1)
    return Figure(100 * (1 - complement**slice_count), standard_error)


def estimate_median(results):
    """Return the median of `results`. Its error comes from the ranks one binomial standard deviation away."""
    results = sorted(results)
    middle, offset = len(results) // 2, int(sqrt(len(results)) / 2)
    return Figure(results[middle], (results[middle + offset] - results[middle - offset]) / 2, 0)
