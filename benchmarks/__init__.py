"""zfx beside its peers. See docs/benchmarks.md, and `python -m benchmarks --help`."""
