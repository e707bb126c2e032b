"""Fused operations. Each has a Triton kernel in `triton/` and a PyTorch twin with the same signature beside its
autograd function, so both run under one backward pass and one set of tests."""

from ft.kernels.logprobs import token_logprobs

__all__ = ["token_logprobs"]
