"""Triton kernels. Imported only where they are used, so Triton is needed only there."""
