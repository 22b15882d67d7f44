"""Rounds weights with an eye on the data that they multiply."""

import numpy as np

from einsmith.ir.dtypes import Array

_MOST_CORRELATED = 1024  # A sum of more terms keeps only each term's own moments.
_SAMPLES_AT_ONCE = 512
_OUTLYING_SHARES = (0.01, 0.02, 0.04, 0.08, 0.16, 0.25)


class Moments:
    """The first and second moments of the data in each term of a sum."""

    def __init__(self, terms: int) -> None:
        self.count = 0
        self._sums, self._squares = np.zeros(terms), np.zeros(terms)
        self._products = np.zeros((terms, terms)) if terms <= _MOST_CORRELATED else None
        self._rng = np.random.default_rng(0)
        self._factored: dict[bool, tuple[Array, Array]] = {}

    def include(self, samples: Array) -> None:
        """Adds samples of the shape (terms, any number)."""
        if samples.shape[1] > _SAMPLES_AT_ONCE:
            chosen = self._rng.choice(samples.shape[1], _SAMPLES_AT_ONCE, replace=False)
            samples = samples[:, chosen]
        self.count += samples.shape[1]
        self._sums += samples.sum(axis=1)
        self._squares += (samples**2).sum(axis=1)
        if self._products is not None:
            self._products += samples @ samples.T

    @property
    def mean(self) -> Array:
        return self._sums / self.count

    @property
    def variance(self) -> Array:
        return np.asarray(np.maximum(self._squares / self.count - self.mean**2, 0))

    def _matrices(self, is_centred: bool) -> tuple[Array, Array]:
        """Returns the second moments, and the Cholesky factor of their inverse.

        Few samples leave the moments nearer independence. The factor says how an error is best
        passed on.
        """
        if is_centred not in self._factored:
            assert self._products is not None
            doubt = self.variance * len(self._sums) / self.count + self.variance.mean() / 100
            matrix = self._products / self.count + np.diag(doubt)
            matrix -= is_centred * np.outer(self.mean, self.mean)
            passing = np.linalg.inv(np.linalg.cholesky(matrix[::-1, ::-1]))[::-1, ::-1]
            self._factored[is_centred] = matrix, np.ascontiguousarray(passing.T)
        return self._factored[is_centred]

    def rounded(self, levels: Array, most: int, is_centred: bool) -> Array:
        """Rounds weights so that later terms make up for each one's error, as in GPTQ.

        The method is that of Frantar et al., 2023. Zeros stay. If `is_centred`, a bias will make up
        for the mean.
        """
        nearest: Array = np.clip(np.rint(levels), -most, most)
        if self._products is None or self.variance.max() <= 1e-6 * (self.mean**2).max():
            return nearest
        matrix, passing = self._matrices(is_centred)
        wanted, chosen = levels.T.copy(), np.empty(levels.shape[::-1])
        errors, is_kept = np.zeros_like(chosen), levels.T != 0
        for term in range(len(wanted)):
            target = wanted[term] - passing[term, :term] @ errors[:term]
            chosen[term] = np.rint(target).clip(-most, most) * is_kept[term]
            errors[term] = (target - chosen[term]) / passing[term, term]
        noises = [((x - levels) @ matrix * (x - levels)).sum(axis=1) for x in (chosen.T, nearest)]
        return np.where((noises[0] < noises[1])[:, None], chosen.T, nearest)

    def noise(self, errors: Array) -> Array:
        """Returns the variance that errors in weights of (channels, terms) bring to each sum."""
        alone = errors**2 @ self.variance
        if self._products is None:
            return np.asarray(alone)
        covariance = self._products / self.count - np.outer(self.mean, self.mean)
        together = np.maximum((errors @ covariance * errors).sum(axis=1), 0)
        # Few samples leave directions unseen, in which the errors may not cancel.
        return np.asarray(together + alone * min(1, len(self._sums) / self.count) / 4)

    def outlying(self, weights: Array, levels: float, tolerance: float) -> "Array | None":
        """Marks the few terms whose large weights, on quiet data, would cost the others bits.

        Returns None unless the error, as a share of the sum, is over `tolerance` and would be
        halved.
        """
        sizes, variance = abs(weights), self.variance
        order = np.argsort(-sizes.max(axis=0))

        def noise(terms: Array) -> float:
            steps = sizes[:, terms].max(axis=1, initial=0) / levels
            return float(steps**2 @ ((sizes[:, terms] > 0) @ variance[terms])) / 12

        counts = {max(1, round(share * len(order))) for share in _OUTLYING_SHARES}
        least, count = min((noise(order[:x]) + noise(order[x:]), x) for x in counts)
        if noise(order) <= max(4 * least, tolerance**2 * float((sizes**2 @ variance).sum())):
            return None
        return np.asarray(np.isin(np.arange(len(order)), order[:count]))
