"""Exact quantiles of more numbers than fit in memory."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

DIGITS = (11, 11, 10)  # bits of a float32 that each pass settles
SIGN = np.uint32(1 << 31)


def quantiles(chunks: Callable[[], Iterable[np.ndarray]], shares: Sequence[float]) -> np.ndarray:  # -> [shares, d]
    """What `np.quantile` gives for the float32 rows [n, d] of all `chunks()` together.

    A float's bits can be made to sort as it does. Each pass counts the next bits of the numbers that still agree with
    a wanted one, so memory is a few histograms.
    """
    count, width = 0, 0
    for chunk in chunks():
        count, width = count + len(chunk), chunk.shape[1]
    places = np.array(shares) * (count - 1)
    ranks, which = np.unique([np.floor(places), np.ceil(places)], return_inverse=True)
    left, found, known = np.tile(ranks[:, None], width), np.zeros((len(ranks), width), np.uint32), 0
    for bits in DIGITS:
        distinct, twin = np.unique(found, axis=0, return_inverse=True)
        counts = np.zeros((len(distinct), width << bits), int)
        for chunk in chunks():
            raw = chunk.astype(np.float32).view(np.uint32)
            keys = np.where(raw >= SIGN, ~raw, raw | SIGN) >> (32 - known - bits)
            prefixes, bins = keys >> bits, (keys & (1 << bits) - 1) + (np.arange(width) << bits)
            for histogram, prefix in zip(counts, distinct, strict=True):
                histogram += np.bincount(bins[prefixes == prefix], minlength=width << bits)
        totals = counts.reshape(len(distinct), width, -1).cumsum(2)[twin.ravel()]
        is_passed = totals <= left[..., None]
        left, found, known = (
            left - (totals * is_passed).max(2),
            found << bits | is_passed.sum(2, np.uint32),
            known + bits,
        )
    below, above = np.where(found >= SIGN, found ^ SIGN, ~found).view(np.float32).astype(float)[which.reshape(2, -1)]
    return below + (above - below) * (places % 1)[:, None]
