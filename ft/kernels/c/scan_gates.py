from ft.kernels.scan_gates import scan_gates

__all__ = ["scan_gates"]
