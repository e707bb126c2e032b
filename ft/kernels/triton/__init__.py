"""Triton kernels and their launchers.

Every kernel sums in float32 and computes offsets in 64 bits. Attention, the scan and the experts have loop
bounds that are known only at run time, on which Triton 3.6's interpreter fails under NumPy 2.4.
"""
