"""Nearest-neighbour search over DCT sign hashes, up to mirroring and rotation by right angles.

A hash is the signs of a 16x16 block of DCT coefficients, from frequency 1 on. Mirroring an image
negates the odd frequencies of one axis, and transposing it transposes the block. So the hashes of
all 8 symmetries follow from one.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

HASH_SIDE = 16
HASH_BYTES = HASH_SIDE**2 // 8
# Hashes are compared only where they agree on all the bits that a probe samples, and then only
# with a few neighbours. So the cost is that of sorting.
_PROBE_COUNT, _PROBE_BITS, _MAX_NEIGHBOURS = 96, 22, 32

_IS_ODD = np.arange(1, HASH_SIDE + 1) % 2
# (4, 16, 16): the bits that each combination of a vertical and a horizontal mirroring inverts.
_MIRROR_MASKS = np.array(
    [(v * _IS_ODD)[:, None] ^ (h * _IS_ODD) for v in (0, 1) for h in (0, 1)], np.uint8
)

# From (P,) indexes and (P,) symmetries of both sides to (P,) booleans: which pairs are matches.
type Matcher = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]


class HashIndex:
    """N hexadecimal hashes in all 8 symmetries. Symmetry 0 is the identity."""

    def __init__(self, hashes: Sequence[str]) -> None:
        packed = np.frombuffer(bytes.fromhex("".join(hashes)), np.uint8)
        bits = np.unpackbits(packed).reshape(len(hashes), HASH_SIDE, HASH_SIDE)
        self._bit_planes = bits.transpose(1, 2, 0).copy()
        variants = [
            np.packbits((block ^ mask).ravel())
            for block in (bits, bits.transpose(0, 2, 1))
            for mask in _MIRROR_MASKS
        ]
        self._words = np.stack(variants).view(np.uint64).reshape(8, len(hashes), HASH_BYTES // 8)

    def compute_distances(
        self, a: np.ndarray, a_symmetry: np.ndarray, b: np.ndarray, b_symmetry: np.ndarray
    ) -> np.ndarray:
        """The Hamming distances between hashes `a` and `b`, each in its given symmetry."""
        difference = self._words[a_symmetry, a] ^ self._words[b_symmetry, b]
        return np.bitwise_count(difference).sum(axis=1, dtype=np.int64)

    def search(self, indexes: np.ndarray, match: Matcher) -> None:
        """Call `match` on candidate pairs among `indexes`.

        Within a probe, the search for a hash ends at its first match, so many copies of one image
        give a chain and not every pair.
        """
        if len(indexes) < 2:
            return
        for keys, symmetries in self._generate_probes():
            # The low bits put equal hashes next to each other in a crowded bucket.
            leading_bits = self._words[symmetries[indexes], indexes, 0] >> np.uint64(_PROBE_BITS)
            sort_keys = keys[indexes].astype(np.uint64) << np.uint64(64 - _PROBE_BITS)
            order = indexes[np.argsort(sort_keys | leading_bits, kind="stable")]
            sorted_keys = np.pad(keys[order], (0, 1), constant_values=-1)
            pending = np.arange(len(order))
            for step in range(1, _MAX_NEIGHBOURS + 1):
                pending = pending[sorted_keys[pending] == sorted_keys[pending + step]]
                if not len(pending):
                    break
                a, b = order[pending], order[pending + step]
                pending = pending[~match(a, symmetries[a], b, symmetries[b])]

    def _generate_probes(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each probe, every hash's least key over the symmetries, and the symmetry giving it.

        A probe samples positions together with their transposes, so that key is invariant.
        """
        upper_triangle = np.argwhere(~np.tri(HASH_SIDE, dtype=bool))
        random = np.random.RandomState(0)  # unlike Generator, the same in every NumPy release
        half = _PROBE_BITS // 2
        powers = (1 << np.arange(half, dtype=np.int32))[:, None]
        for _ in range(_PROBE_COUNT):
            rows, columns = upper_triangle[random.permutation(len(upper_triangle))[:half]].T
            upper, lower, upper_masks, lower_masks = (
                (planes[position] * powers).sum(axis=0, dtype=np.int32)
                for planes in (self._bit_planes, _MIRROR_MASKS.transpose(1, 2, 0))
                for position in ((rows, columns), (columns, rows))
            )
            masks = (upper_masks << half | lower_masks)[:, None]
            keys = np.concatenate(
                [(upper << half | lower) ^ masks, (lower << half | upper) ^ masks]
            )
            ranked = (keys << 3 | np.arange(8, dtype=np.int32)[:, None]).min(axis=0)
            yield ranked >> 3, ranked & 7
