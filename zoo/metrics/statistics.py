"""Summary statistics, confidence intervals and significance tests of per-case scores."""

from collections.abc import Sequence

import numpy as np

# The 10,000 bootstrap resamples are drawn in batches, to bound the memory.
BATCH_COUNT, BATCH_SIZE = 20, 500


def summarize_values(values: Sequence[float]) -> dict[str, float | None]:
    """Return the mean, SD, quartiles, confidence interval and count. One value has no SD."""
    q1, median, q3 = (float(value) for value in np.percentile(values, [25, 50, 75]))
    return {
        "mean": float(np.mean(values)),
        "sd": float(np.std(values, ddof=1)) if len(values) > 1 else None,
        "median": median,
        "q1": q1,
        "q3": q3,
        **compute_bootstrap_interval(values),
        "n": len(values),
    }


def compute_bootstrap_interval(values: Sequence[float]) -> dict[str, float | None]:
    """Return `ci_low` and `ci_high`, the 95% percentile bootstrap interval of the mean.

    The result is deterministic and independent of the order of `values`. One value gives None.
    """
    if len(values) < 2:
        return {"ci_low": None, "ci_high": None}
    # Not scipy.stats.bootstrap, whose import would slow down every evaluation and report.
    generator, sample = np.random.default_rng(0), np.sort(values)
    batch_shape = (BATCH_SIZE, len(sample))
    means = [generator.choice(sample, batch_shape).mean(axis=1) for _ in range(BATCH_COUNT)]
    low, high = np.percentile(means, [2.5, 97.5])
    return {"ci_low": float(low), "ci_high": float(high)}


def compute_wilcoxon_p_value(differences: Sequence[float]) -> float:
    """Return the two-sided Wilcoxon signed-rank p-value of the non-zero paired `differences`."""
    from scipy.stats import wilcoxon  # Slow to import, and only comparisons need it.

    nonzero = [difference for difference in differences if difference != 0]
    return float(wilcoxon(nonzero).pvalue) if nonzero else 1.0


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Adjust `p_values` for multiple comparisons by Holm's step-down method."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted = np.empty(len(order))
    adjusted[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return adjusted.tolist()
