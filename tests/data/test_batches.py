import pytest
import torch

from hyenakit.data import RandomBatches, SequentialBatches


def counting(size):
    return torch.arange(size, dtype=torch.uint8)


def test_random_batches_are_shifted_windows_from_anywhere_in_the_text():
    batches = list(RandomBatches(counting(10), length=4, batch_size=8, steps=20, seed=0))
    inputs, targets = map(torch.cat, zip(*batches, strict=True))
    assert torch.equal(inputs, inputs[:, :1] + torch.arange(4))
    assert torch.equal(targets, inputs + 1)
    assert len(inputs) == 160
    assert inputs[:, 0].unique().tolist() == [0, 1, 2, 3, 4, 5]


def test_a_batch_depends_on_the_seed_and_the_step_alone():
    def batches(seed, steps):
        return RandomBatches(counting(250), length=4, batch_size=8, steps=steps, seed=seed)

    third = batches(seed=1, steps=5)[3][0]
    assert torch.equal(list(batches(seed=1, steps=9))[3][0], third)
    for seed, step in [(1, 4), (2, 3), (2, 2), (3, 1)]:
        assert not torch.equal(batches(seed, steps=5)[step][0], third)


@pytest.mark.parametrize("size", [2, 4, 5, 6, 13, 14, 100])
def test_sequential_batches_predict_every_token_once(size):
    batches = list(SequentialBatches(counting(size), length=4, batch_size=3))
    assert torch.cat([y.flatten() for _, y in batches]).tolist() == list(range(1, size))
    assert all(torch.equal(x + 1, y) and len(x) <= 3 and x.shape[1] <= 4 for x, y in batches)
