"""Inverses of triangular matrices, and of the matrices that they factor."""

from cobnut.linalg._inverses import cholesky_inverse, tri_inverse

__all__ = ["cholesky_inverse", "tri_inverse"]
