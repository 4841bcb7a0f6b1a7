"""Our kernels and layers beside their peers. Run `python -m benchmarks --help`."""
