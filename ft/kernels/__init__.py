"""Fused operations. Each has a Triton kernel in `triton/` and a PyTorch twin with the same signature beside its
autograd function, so both run under one backward pass and one set of tests."""

__all__: list[str] = []
