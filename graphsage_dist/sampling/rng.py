"""Counter-based random numbers: pure functions that give the same results on integers, int64 tensors and in Numba.

A batch therefore depends neither on the number of partitions nor on the steps before it.
"""

from typing import Any

from numba.extending import register_jitable

UINT32_MASK = 0xFFFFFFFF


@register_jitable
def hash_random(key: Any, counter: Any) -> Any:
    """Hash two integers below 2³² to 32 random bits, which can serve as another key. No product overflows int64."""
    x = (counter * 0x2C1B3C6D + key) & UINT32_MASK
    x = ((x ^ (x >> 16)) * 0x21F0AAAD + (key >> 7)) & UINT32_MASK
    x = ((x ^ (x >> 15)) * 0x735A2D97) & UINT32_MASK
    return x ^ (x >> 15)


def hash_random_below(key: Any, counter: Any, bound: int) -> Any:
    """Return a uniform integer in [0, `bound`): 62 random bits modulo `bound`. 32 bits would bias a large bound."""
    return ((hash_random(key, counter) << 30) ^ hash_random(key ^ UINT32_MASK, counter)) % bound


@register_jitable(error_model="numpy")
def compute_sample_index(random_bits: Any, slot: Any, degree: Any, fanout: int) -> Any:
    """Return element `slot` of a systematic sample of `fanout` indices below `degree`, which must be at least `fanout`.

    The indices are evenly spaced from a start that the 32 `random_bits` choose. None repeats; all are equally likely.
    """
    return (slot * degree + ((random_bits * degree) >> 32)) // fanout
