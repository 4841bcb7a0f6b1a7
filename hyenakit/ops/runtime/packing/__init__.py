"""Packed documents: finding them, and laying them out for the reference and for kernels."""
