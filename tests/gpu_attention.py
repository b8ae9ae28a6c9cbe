"""A GPU's attention kernels in plain PyTorch, with their operands, results and layouts, for tests on the CPU."""

import contextlib
import itertools
from unittest import mock

import torch
from torch.nn.functional import pad

aten = torch.ops.aten


def _scores(query, key, bias, is_causal, scale):
    scores = query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5) + (0 if bias is None else bias)
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf) if is_causal else scores


def _forward(query, key, value, bias, is_causal, scale):
    scores = _scores(query, key, bias, is_causal, scale)
    return (scores.softmax(-1).nan_to_num() @ value.float()).to(query.dtype), scores.logsumexp(-1)


def _backward(incoming, query, key, value, out, sums, bias, is_causal, scale):
    """Like the kernels, it trusts the output and the logsumexp that it is given."""
    weights = (_scores(query, key, bias, is_causal, scale) - sums[..., None]).exp().nan_to_num()
    incoming, factor = incoming.float(), scale or query.shape[-1] ** -0.5
    of_scores = weights * (incoming @ value.float().mT - (incoming * out).sum(-1, keepdim=True))
    gradients = of_scores @ key.float() * factor, of_scores.mT @ query.float() * factor, weights.mT @ incoming
    return [gradient.to(query.dtype) for gradient in (*gradients, of_scores)]


def _by_position(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _seeds():
    return torch.zeros((), dtype=torch.int64), torch.zeros((), dtype=torch.int64)


@contextlib.contextmanager
def gpu_attention():
    """Gives a list that gets the name of each kernel that runs, and the number of its scores for one head."""
    calls = []

    def masked(name, query, key):
        calls.append((name, len(query) * query.shape[2] * key.shape[2]))

    def efficient(query, key, value, bias, with_sums, dropout=0.0, is_causal=False, *, scale=None):
        masked("efficient", query, key)
        out, sums = _forward(query, key, value, bias, is_causal, scale)
        sums = pad(sums, (0, -sums.shape[2] % 32), value=torch.inf)
        return _by_position(out), sums if with_sums else sums[..., :0], *_seeds()

    def efficient_backward(incoming, query, key, value, bias, out, sums, _, __, ___, wanted, causal=False, scale=None):
        masked("efficient", query, key)
        assert sums.is_contiguous() and sums.shape[2] == -(-query.shape[2] // 32) * 32
        sums = sums[..., : query.shape[2]]
        *gradients, of_bias = _backward(incoming, query, key, value, out, sums, bias, causal, scale)
        return *map(_by_position, gradients), of_bias if wanted[3] else None

    def cudnn(query, key, value, bias, with_sums, dropout=0.0, is_causal=False, debug=False, *, scale=None):
        masked("cudnn", query, key)
        out, sums = _forward(query, key, value, bias, is_causal, scale)
        lengths = query.shape[2], key.shape[2]
        return torch.empty_like(query).copy_(out), sums[..., None], None, None, *lengths, *_seeds(), None

    def cudnn_backward(incoming, query, key, value, out, sums, _, __, bias, *rest, scale=None):
        masked("cudnn", query, key)
        assert sums.is_contiguous() and rest[2:4] == (query.shape[2], key.shape[2])
        gradients = _backward(incoming, query, key, value, out, sums.squeeze(3), bias, rest[-1], scale)
        return tuple(map(torch.Tensor.copy_, map(torch.empty_like, (query, key, value)), gradients))

    def documents(tensors, borders, longest, is_causal, window_size_left, window_size_right, scale=None):
        assert borders.dtype is torch.int32 and borders[0] == 0 and borders[-1] == len(tensors[0])
        assert longest >= borders.diff().max() and all(tensor.stride(-1) == 1 for tensor in tensors[:3])
        calls.append(("flash", int(borders.diff().square().sum())))
        for start, stop in itertools.pairwise(borders.tolist()):
            shown = torch.ones(stop - start, stop - start, dtype=torch.bool)
            shown = shown.triu(-window_size_left) if window_size_left >= 0 else shown
            shown = shown.tril(window_size_right) if window_size_right >= 0 else shown
            yield *(tensor[start:stop].transpose(0, 1) for tensor in tensors), shown.log(), is_causal, scale

    def flash(query, key, value, borders, _, longest, __, dropout, is_causal, debug, **how):
        parts = [_forward(*each) for each in documents((query, key, value), borders, longest, is_causal, **how)]
        out, sums = (torch.cat(each, 1) for each in zip(*parts, strict=True))
        return torch.empty_like(query).copy_(out.transpose(0, 1)), sums, *_seeds(), None

    def flash_backward(*args, **how):
        *tensors, sums, borders, _, longest, _, _, is_causal, _, _ = args
        assert sums.is_contiguous()
        parts = [_backward(*each) for each in documents((*tensors, sums.t()), borders, longest, is_causal, **how)]
        gradients = (torch.cat(each, 1).transpose(0, 1) for each in zip(*parts, strict=True))
        return tuple(map(torch.Tensor.copy_, map(torch.empty_like, tensors[1:4]), gradients))

    kernels = {
        "_scaled_dot_product_efficient_attention": efficient,
        "_scaled_dot_product_efficient_attention_backward": efficient_backward,
        "_scaled_dot_product_cudnn_attention": cudnn,
        "_scaled_dot_product_cudnn_attention_backward": cudnn_backward,
        "_flash_attention_forward": flash,
        "_flash_attention_backward": flash_backward,
    }
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items():
            library.impl(name, kernel, "CPU")
        with mock.patch("zfx.ir.documents.can_use_flash_attention", return_value=True):
            yield calls


def attend(kernel, query, key, value, mask):
    """What `scaled_dot_product_attention` does on a GPU, once it has chosen this kernel."""
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, 0.0, -65504.0 if kernel == "cudnn" else -torch.inf).to(query.dtype)  # as in torch 2.11
    if mask is not None and kernel == "efficient":
        mask = mask.expand(*query.shape[:3], key.shape[2])
    op = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
    return op(query, key, value, mask, torch.is_grad_enabled(), 0.0, mask is None, scale=0.3)[0]
