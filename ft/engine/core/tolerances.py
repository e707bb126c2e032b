"""How far a fast path may be from its reference. Rounding stays well below these, and a real fault goes far above."""

_DTYPES = ("float32", "float16", "bfloat16")
_TOLERANCES = {
    # A route against plain PyTorch. In 16 bits, twice the reference's own error against float32 comes on top.
    "log-probabilities": (1e-4, 1e-4, 1e-4),  # RMS
    "gradient": (1e-3, 1e-3, 1e-3),  # relative
    "causality": (1e-3, 1e-3, 1e-3),  # of a prefix under two endings, in float32; RMS
    "attention": (1e-4, 4e-3, 3e-2),  # a kernel against float32; relative, in the output and in each gradient
    "training graph": (1e-3, 0.02, 0.1),  # a replay against an eager pass; relative
    "decoding graph": (0.02, 0.02, 0.02),  # likewise, in each logit
    "sampler": (1e-3, 0.05, 0.2),  # against the training pass; the mean difference in log-probability
    "export": (2e-3, 0.15, 0.15),  # against base plus adapter; RMS, as a share of the logits' spread
}


def tolerance(check: str, dtype: object) -> float:
    """Looks up a check's tolerance. `dtype` is a torch dtype or its name."""
    return _TOLERANCES[check][_DTYPES.index(str(dtype).removeprefix("torch."))]
