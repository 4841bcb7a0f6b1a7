"""Learned filters. Each maps u (batch, channels, length) to `post_gate * conv(pre_gate * u)`."""

from hyenakit.layers.filters.base import Filter
from hyenakit.layers.filters.explicit import ExplicitFilter
from hyenakit.layers.filters.implicit import ImplicitFilter
from hyenakit.layers.filters.modal import DiagonalSSM, ModalFilter

__all__ = ["DiagonalSSM", "ExplicitFilter", "Filter", "ImplicitFilter", "ModalFilter"]
