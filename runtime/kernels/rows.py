"""Adds an embedding's gradient to its table."""

import torch
from torch import Tensor


def add_rows(table: Tensor, values: Tensor, rows: Tensor) -> None:
    """`table[rows] += values`, where the values of a row that repeats are summed in fp32 before they are rounded."""
    if table.itemsize >= 4:
        table.index_put_([rows], values.to(table.dtype), accumulate=True)
        return
    # Each row's sum goes to the place of its first repeat in sorted order. The other places add zeros.
    ordered = rows.flatten().sort().values
    places = torch.searchsorted(ordered, rows.contiguous())
    terms = values if values.is_cuda else values.float()  # Only CUDA's kernel sums in fp32 by itself.
    sums = torch.ops.aten.embedding_dense_backward(terms, places, len(ordered), -1, False)
    table.index_add_(0, ordered, sums.to(table.dtype))
