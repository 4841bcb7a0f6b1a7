import numpy as np

from hyenakit.data.examples import Example, hold_out, shuffled


def test_folds_cover_every_row_once_and_keep_repeats_together():
    examples = [Example(np.array([row % 23]), row) for row in range(60)]
    held = []
    for fold in range(5):
        train, val = hold_out(examples, 0.2, fold)
        assert len(train) + len(val) == 60
        assert {e.ids[0] for e in train}.isdisjoint(e.ids[0] for e in val)
        held += [example.label for example in val]
    assert sorted(held) == list(range(60))


def test_each_pass_visits_every_example_in_a_new_order():
    first, second = (
        np.concatenate(shuffled(9, batch_size=6, steps=3, seed=0)).reshape(2, 9).tolist()
    )
    assert sorted(first) == sorted(second) == list(range(9))
    assert first != second
