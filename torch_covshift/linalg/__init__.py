"""Numerical linear algebra on tensors and callables. Nothing here knows about kernels."""
