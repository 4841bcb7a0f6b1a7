"""How a call to `fft_conv` divides into series of launches, and each one's share of the filter."""

from collections.abc import Iterator

from torch import Tensor

from hyenakit.ops.fft_conv.passes import Batch, Tensors, in_groups
from hyenakit.ops.fft_conv.tunings import SMALLEST, spectrum_sizes, transform_size
from hyenakit.ops.runtime.cards import card
from hyenakit.ops.runtime.packing.windows import Documents

_TAPS, _FUTURE_TAPS = ("k", "grad_k"), ("k_future", "grad_future")


def batches(
    rows: Tensors, filters: Tensors, table: Tensor | None, runs: Tensor | None
) -> Iterator[tuple[Batch, Tensors, Tensors]]:
    """Each batch with its rows and filters: all samples, or the documents of each size in turn."""
    samples, _, length = rows["u"].shape
    if table is None or runs is None:
        shares = [(Batch(samples, transform_size(length)), filters)]
    else:
        shares = []
        for doublings in range((transform_size(length) // SMALLEST).bit_length()):
            size = SMALLEST << doublings
            most = (length - 1) // (size // 2) if doublings else length
            batch = Batch(samples * most, size, Documents(table, runs[doublings]))
            shares.append((batch, _share(filters, size)))
    for batch, share in shares:
        for group in in_groups(batch, rows, share):
            yield batch, *group


def _share(filters: Tensors, size: int) -> Tensors:
    """The taps that a transform of this size holds, and its part of the spectra of all sizes."""
    spectra, scales = filters["spectra"], filters["scales"]
    channels, (_, residues) = len(spectra), spectrum_sizes(size, card(spectra.device))
    before = size - SMALLEST  # The sum of the smaller sizes.
    share = {
        "spectra": spectra.view(-1, channels)[2 * before :][: 2 * size].view(channels, -1),
        "scales": scales.view(-1, channels)[before // SMALLEST :][:residues].view(channels, -1),
    }
    for names, taps in ((_TAPS, size), (_FUTURE_TAPS, size - 1)):
        share |= {name: filters[name][:, :taps] for name in names if filters.get(name) is not None}
    return filters | share
