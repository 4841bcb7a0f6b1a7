"""The references are what CPU users run, so their memory is linear in length."""

import torch

from tests.ops.convolutions import Backend, gradients, make, random_cotangents, run
from tests.support import PeakMemory


def test_memory_of_the_reference_is_linear_in_length(op):
    def peak(length):
        inputs = make(op, torch.float32, 1, 1, length)
        with PeakMemory() as memory:
            outputs = run(op, Backend("reference", torch.float32), inputs)
            gradients(inputs, outputs, random_cotangents(outputs))
        return memory.peak

    # So long that even a matrix between all pairs of chunks would show.
    assert peak(2**18) < 4.5 * peak(2**16)
