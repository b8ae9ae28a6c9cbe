"""Frozen weights that another library has quantized.

The tensors of such a weight are packed into one integer parameter, which the rest of zfx shards, gathers, offloads
and saves like any other. Its `Format` turns the gathered words back into the library's own object.
"""
