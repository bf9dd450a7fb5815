"""Philox 4x32-10 and its conversions, in plain Python."""

import math

WORD = 2**32


def philox(key, counter):
    (x, y, z, w), low, high = counter, key % WORD, key // WORD
    for _ in range(10):
        first, second = 0xD2511F53 * x, 0xCD9E8D57 * z
        x, y, z, w = second // WORD ^ y ^ low, second % WORD, first // WORD ^ w ^ high, first % WORD
        low, high = (low + 0x9E3779B9) % WORD, (high + 0xBB67AE85) % WORD
    return x, y, z, w


def uniform(high, low):
    return ((high >> 6 << 26) + (low >> 6) + 0.5) / 2**52


def normal(x, y, z, w):
    return math.sqrt(-2 * math.log(uniform(x, y))) * math.cos(2 * math.pi * uniform(z, w))
