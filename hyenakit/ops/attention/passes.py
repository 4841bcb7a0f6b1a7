"""The launches of `attention`."""

from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hyenakit.ops.attention import backward_kernels, forward_kernels, tunings
from hyenakit.ops.attention.forward_kernels import Partials
from hyenakit.ops.attention.softmax import Scoring, Statistics
from hyenakit.ops.attention.tiles import Heads
from hyenakit.ops.attention.tunings import ROW_ALIGNMENT, Problem, Tile
from hyenakit.ops.attention.visibility import Limits, Sizes
from hyenakit.ops.runtime.cards import card, ceil_div
from hyenakit.ops.runtime.launch import launch


class Call:
    """The arguments of the operator in the terms of its kernels, and the passes over them."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        key_lengths: Tensor | None,
        document_starts: Tensor | None,
        document_ends: Tensor | None,
        seed: Tensor | None,
        causal: bool,
        window: int | None,
        dropout: float,
        scale: float,
    ) -> None:
        (self.batch, queries, heads, dim), (_, keys, kv_heads, value_dim) = q.shape, v.shape
        reach = max(queries, keys) if window is None else window - 1
        group, plain = heads // kv_heads, bias is None and seed is None
        self.device = q.device
        self.q, self.k, self.v = _heads(q), _heads(k), _heads(v)
        self.scoring = Scoring(scale, dropout, seed, *_bias_fields(bias))
        self.limits = Limits(key_lengths, document_starts, document_ends)
        self.sizes = Sizes(heads, queries, keys, behind=reach, ahead=0 if causal else reach)
        self.constants = {"GROUP": group, "DIM": dim, "VALUE_DIM": value_dim}
        local = document_starts is not None or (window is not None and window <= tunings.SHORT)
        width = max(dim, value_dim)
        self.problem = Problem(card(q.device), queries, keys, group, width, causal, plain, local)

    def forward(self, out: Tensor, saved: Tensor) -> None:
        """Fill `out`, and the statistics that are `saved` for the backward pass."""
        statistics = _statistics(saved, deltas=None)
        if tile := tunings.decoding(self.problem):
            self._decode(tile, _heads(out), statistics)
        else:
            self._attend(tunings.choose(self.problem).forward, _heads(out), statistics)

    def backward(self, out: Tensor, saved: Tensor, grad_out: Tensor, *grads: Tensor) -> None:
        """Fill `grads`: those of q, k and v, and that of the bias if there is a fourth."""
        statistics = _statistics(saved, deltas=saved.new_empty(saved.shape[1:]))
        outs, (grad_q, *grad_kv) = (_heads(out), _heads(grad_out)), map(_heads, grads[:3])
        if tile := tunings.one_pass(self.problem):
            self._by_queries(tile, statistics, *outs, grad_q, *grad_kv)
        else:
            chosen = tunings.choose(self.problem)
            self._by_queries(chosen.by_queries, statistics, *outs, grad_q, None, None)
            self._by_keys(chosen.by_keys, statistics, outs[1], *grad_kv)
        if len(grads) > 3:
            self._by_bias(tunings.by_bias(self.problem), statistics, outs[1], grads[3])

    def _attend(self, tile: Tile, out: Heads, statistics: Statistics) -> None:
        programs = self.batch * self.sizes.heads * ceil_div(self.sizes.queries, tile.rows)
        descriptors = self._key_descriptors(tile)
        self._launch(forward_kernels.forward, programs, tile, out, *descriptors, statistics)

    def _decode(self, tile: Tile, out: Heads, statistics: Statistics) -> None:
        (batch, queries, heads, value_dim), group = out.data.shape, self.problem.group
        programs = batch * (heads // group) * ceil_div(queries * group, tile.rows)
        shares = tunings.key_shares(self.problem, programs)
        rows, empty = batch * heads * queries, statistics.log_sums.new_empty
        partials = Partials(*(empty(rows, shares, width) for width in (1, 1, value_dim)))
        self._launch(forward_kernels.partial_sums, programs * shares, tile, partials, shares=shares)
        arguments = partials, out, statistics, self.scoring, heads, queries, shares, value_dim
        launch(forward_kernels.merge, rows, self.device, *arguments, num_warps=2)

    def _by_queries(self, tile: Tile, statistics: Statistics, *tensors: Heads | None) -> None:
        programs = self.batch * self.sizes.heads * ceil_div(self.sizes.queries, tile.rows)
        arguments = *tensors, *self._key_descriptors(tile), statistics
        self._launch(backward_kernels.by_queries, programs, tile, *arguments)

    def _by_keys(self, tile: Tile, statistics: Statistics, grad_out: Heads, *grads: Heads) -> None:
        batch, keys, kv_heads, _ = self.k.data.shape
        programs = batch * kv_heads * ceil_div(keys, tile.rows)
        descriptors = _descriptor(self.q, tile), _descriptor(grad_out, tile)
        arguments = grad_out, *grads, *descriptors, statistics
        self._launch(backward_kernels.by_keys, programs, tile, *arguments)

    def _by_bias(self, tile: Tile, statistics: Statistics, grad_out: Heads, grad: Tensor) -> None:
        batch, heads, rows, keys = grad.shape
        if keys == 1 or grad.numel() == 0:  # A softmax ignores what all its scores share.
            grad.zero_()
            return
        blocks = batch * heads * ceil_div(rows, tile.rows)
        terms = self.batch * self.sizes.heads * ceil_div(self.sizes.queries, tile.rows) // blocks
        programs = blocks * ceil_div(keys, tile.step)
        shares = tunings.shares(self.problem.card, programs, most=terms)
        sums = grad if shares == 1 else grad.new_empty(shares, *grad.shape, dtype=torch.float32)
        shape = {"batch": self.batch, "bias_batch": batch, "bias_heads": heads, "bias_rows": rows}
        kernel, arguments = backward_kernels.by_bias, (grad_out, sums, statistics)
        self._launch(kernel, programs * shares, tile, *arguments, **shape, shares=shares)
        if shares > 1:
            grad.copy_(sums.sum(0))

    def _key_descriptors(self, tile: Tile) -> tuple[TensorDescriptor | None, ...]:
        if self.limits.key_lengths is not None:  # TMA would read what the unfilled cache holds.
            return None, None
        return _descriptor(self.k, tile), _descriptor(self.v, tile)

    def _launch(self, kernel: Any, programs: int, tile: Tile, *middle: Any, **sizes: int) -> None:
        """The kernels' arguments start and end alike."""
        arguments = self.q, self.k, self.v, *middle, self.scoring, self.limits, *self.sizes
        options = sizes | self.constants | tile.options()
        launch(kernel, programs, self.device, *arguments, **options)


def _strides(x: Tensor) -> list[int]:
    """Those of x, with 0 for an axis of one entry, whose own stride can be anything."""
    return [0 if size == 1 else stride for size, stride in zip(x.shape, x.stride(), strict=True)]


def _heads(x: Tensor) -> Heads:
    """x, copied only if its rows are not adjacent values that start on 16 bytes."""
    sample, row, head, column = _strides(x)
    if column != 1 or (sample | row | head) % 8 or x.data_ptr() % 16:
        x = x.clone(memory_format=torch.contiguous_format)
        sample, row, head, _ = _strides(x)
    return Heads(x, sample, row, head)


def _descriptor(x: Heads, tile: Tile) -> TensorDescriptor | None:
    """What TMA needs to load the first part of x's tiles. Expanded tensors go without."""
    if not tile.tma or x.data.numel() == 0:
        return None
    batch, length, heads, width = x.data.shape
    shape, strides = [batch, heads, length], [x.sample_stride, x.head_stride, x.row_stride]
    if any(size > 1 and stride == 0 for size, stride in zip(shape, strides, strict=True)):
        return None
    strides = [stride or width for stride in strides]
    block = [1, 1, tile.step, tunings.part_width(width, 0)]
    return TensorDescriptor(x.data, [*shape, width], [*strides, 1], block)


def _bias_fields(bias: Tensor | None) -> tuple[Any, ...]:
    if bias is None:
        return ()
    if bias.dtype == torch.bool:
        bias = _with_aligned_rows(bias.view(torch.uint8))
        return bias, *_strides(bias)
    bias = _with_aligned_rows(bias)
    return bias, *_strides(bias), torch.finfo(bias.dtype).min


def _with_aligned_rows(bias: Tensor) -> Tensor:
    """Pad a bias whose rows are ragged, which the kernels would load one value at a time."""
    bias = bias[tuple(slice(None if stride else 1) for stride in bias.stride())]  # Not expanded.
    (*strides, column), keys = _strides(bias), bias.shape[3]
    ragged = any(n % ROW_ALIGNMENT for n in (keys, *strides, bias.data_ptr()))
    if column == 0 or (column == 1 and not ragged):
        return bias
    padded = bias.new_empty(*bias.shape[:3], ceil_div(keys, ROW_ALIGNMENT) * ROW_ALIGNMENT)
    return padded[..., :keys].copy_(bias)  # The padding may hold anything: its keys are hidden.


def _statistics(saved: Tensor, deltas: Tensor | None) -> Statistics:
    return Statistics(saved[0], saved[1] if len(saved) > 1 else None, deltas)
