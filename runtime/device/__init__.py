"""The thin layer in which the CPU and CUDA differ."""
