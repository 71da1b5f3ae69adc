"""The hazards of a model that fails as soon as it reads one critical bit flipped.

A scan says nothing of flips together, so the upper bound lets any two wrong bits break the model.
"""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from bitflip.faults.secded import CHECK_BITS, DATA_BITS
from bitflip.studies.risk.critical import CriticalBits
from bitflip.studies.risk.lifetime import Hazard, Hazards, Numbers, at_least, hazard_of

CODE_BITS = DATA_BITS + CHECK_BITS


def unprotected(critical: CriticalBits) -> Hazards:
    def any_of(count: float) -> Hazard:
        return lambda dose: count * dose

    def any_or_a_pair(dose: Numbers) -> Numbers:
        return critical.most * dose + hazard_of(at_least(2, critical.bits - critical.most, dose))

    # One harmless bit alone makes no pair, and still the bound must be finite.
    worst = any_or_a_pair if critical.most or critical.bits > 1 else any_of(1)
    return Hazards(any_of(critical.fewest), any_of(critical.likely), worst, is_worst_case=True)


def under_secded(critical: CriticalBits, code_words: int) -> Hazards:
    """Spread over many code words, critical bits are in the most pairs, so that is worst."""

    def spread(count: float) -> Hazard:
        each, fuller = divmod(count, code_words)
        return partial(_of_words, {int(each): code_words - fuller, int(each) + 1: fuller})

    full, rest = divmod(math.floor(critical.fewest), DATA_BITS)
    packed = partial(_of_words, {DATA_BITS: full, rest: 1})
    worst = partial(_of_words, {CODE_BITS: code_words})
    return Hazards(packed, spread(critical.likely), worst, is_worst_case=True)


def _of_words(words: Mapping[int, float], dose: Numbers) -> Numbers:
    """`words[k]` code words have k critical bits. One fails at two flips, if one is critical."""
    total = np.zeros_like(dose)
    for critical, count in words.items():
        if critical and count:
            two = at_least(2, critical, dose)
            one = at_least(1, critical, dose) - two
            total += count * hazard_of(two + one * at_least(1, CODE_BITS - critical, dose))
    return total
