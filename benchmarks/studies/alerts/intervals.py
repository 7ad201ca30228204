"""The coverage of the pass rate's interval, and the calls saved by judging one turn of each session."""

from collections import Counter
from math import comb, hypot
from statistics import fmean
from typing import NamedTuple

from afterword.aggregation.estimators import (
    compute_pair_moments,
    compute_row_moments,
    estimate_pass_rate,
    sum_moments,
)
from afterword.scoring.sampling import compute_sample_hash
from benchmarks.report import print_row, print_table_header
from benchmarks.studies.alerts.figures import Figure, estimate_percentage
from benchmarks.studies.alerts.traffic import compute_failure_distribution, sample_poisson


class Stratum(NamedTuple):
    """A part of a sample with one sampling weight and one true pass rate."""

    mean_judged: float
    weight: float
    pass_rate: float
    turns_per_session: int = 1


# Each sample's strata, and its target coverage in percent.
SAMPLES = {
    "Two slices, weights 1 and 3, 600 turns": ([Stratum(300, 1, 0.82), Stratum(300, 3, 0.95)], 93.5),
    "The same, 60 turns": ([Stratum(30, 1, 0.82), Stratum(30, 3, 0.95)], 93.5),
    "A hard fifth, 1.7 times undersampled": ([Stratum(200 / 1.7, 1.7, 0.7), Stratum(800, 1, 0.98)], 93.5),
    "The same, 10 times": ([Stratum(20, 10, 0.7), Stratum(800, 1, 0.98)], 91),
    "The rate changes in mid-window": ([Stratum(100, 10, 0.95), Stratum(1000, 1, 0.8)], 93.5),
    "A bad tenth, 10 times oversampled": ([Stratum(500, 1, 0.5), Stratum(450, 10, 0.95)], 93.5),
    "Sessions, 1,000 turns": ([Stratum(1000, 1, 0.89, 5)], 93.5),
    "Sessions, 150 turns": ([Stratum(150, 1, 0.89, 5)], 93.5),
    "Sessions and weights": ([Stratum(500, 1, 0.82, 5), Stratum(500, 3, 0.95, 5)], 93.5),
}

_TURNS_PER_SESSION = 5
_SESSION_COUNT = 500
_SAMPLE_RATE = 0.1


def report_coverage(rng, run_count):
    """Print how often the 95% interval contains the true pass rate, for each of `SAMPLES`."""
    print_table_header("Coverage of the 95% interval, %.", "Sample", "Covered")
    for name, (strata, target) in SAMPLES.items():
        true_rate = fmean(
            [stratum.pass_rate for stratum in strata],
            [stratum.mean_judged * stratum.weight for stratum in strata],
        )
        estimates = (_estimate_from_sessions(_sample_strata(rng, strata)) for _ in range(run_count))
        coverage = estimate_percentage(estimate.low <= true_rate <= estimate.high for estimate in estimates)
        print_row(name, coverage.format_with_target(minimum=target))


def _sample_strata(rng, strata):
    """Yield ((weight, judged turns, failed turns), session count) for one random sample of `strata`."""
    for mean_judged, weight, pass_rate, turn_count in strata:
        for failed, probability in enumerate(compute_failure_distribution(turn_count, pass_rate)):
            yield (weight, turn_count, failed), sample_poisson(rng, mean_judged / turn_count * probability)


def _estimate_from_sessions(session_counts):
    """Return the pass rate's estimate from ((weight, judged turns, failed turns), session count) items."""
    terms = []
    for (weight, turn_count, failed), session_count in session_counts:
        passed = turn_count - failed
        pair_counts = [session_count * pairs for pairs in (comb(failed, 2), failed * passed, comb(passed, 2))]
        terms.append(compute_row_moments(weight, session_count * turn_count, session_count * passed))
        terms.append(compute_pair_moments(weight**2, pair_counts))
    return estimate_pass_rate(sum_moments(terms))


def report_calls_saved(rng, run_count):
    """Print the variance ratio of judging all turns to judging one turn of five times as many sessions."""
    print_table_header(
        "Calls saved at equal variance by judging one turn from five times the sessions.",
        "Times fewer",
    )
    squared_errors = zip(*(_simulate_squared_errors(rng) for _ in range(run_count)), strict=True)
    all_turns, one_turn = map(estimate_percentage, squared_errors)
    ratio = all_turns.value / one_turn.value
    relative_error = hypot(
        all_turns.standard_error / all_turns.value, one_turn.standard_error / one_turn.value
    )
    print_row(Figure(ratio, ratio * relative_error, 2).format_with_target(minimum=2))


def _simulate_squared_errors(rng, pass_rate=0.89):
    """Return the squared errors of an all-turns and a one-turn sample with equal expected judge calls."""
    salt, all_turns, one_turn = str(rng.random()), Counter(), Counter()
    distribution = compute_failure_distribution(_TURNS_PER_SESSION, pass_rate)
    failure_counts = rng.choices(range(_TURNS_PER_SESSION + 1), distribution, k=_SESSION_COUNT)
    for session_index, failed in enumerate(failure_counts):
        sample_hash = compute_sample_hash(salt, str(session_index))
        if sample_hash < _SAMPLE_RATE * _TURNS_PER_SESSION:
            one_turn[1 / _SAMPLE_RATE, 1, rng.random() < failed / _TURNS_PER_SESSION] += 1
        if sample_hash < _SAMPLE_RATE:
            all_turns[1 / _SAMPLE_RATE, _TURNS_PER_SESSION, failed] += 1
    return [
        (_estimate_from_sessions(sample.items()).rate - pass_rate) ** 2 for sample in (all_turns, one_turn)
    ]
