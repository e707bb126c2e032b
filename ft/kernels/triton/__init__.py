"""Triton kernels and their launchers.

Every kernel widens to float32 on load, computes offsets in 64 bits, and has loop bounds that are known at
compile time (Triton 3.6's interpreter fails on others under NumPy 2.4).
"""
