import numpy as np
import pytest

from dualtrain.loading.cropping import Cropping
from dualtrain.loading.requests import TrainingRequests, scoring_requests
from dualtrain.loading.sampler import SampleOrder, Share
from dualtrain.recipe.augment import Augment

SAMPLES = np.arange(100, 203)
SIZES = np.random.default_rng(0).integers(20, 60, (203, 2))
CROPPING = Cropping((16, 16), "crop", Augment(crop_scale=(0.3, 1), flip="both"))


def epoch(order, number):
    return np.concatenate([order.batch(step) for step in range(number * 6, number * 6 + 6)]).tolist()


def test_an_epoch_is_whole_batches_of_distinct_samples_in_a_fresh_order():
    order = SampleOrder(SAMPLES, 16, seed=0)
    epochs = [epoch(order, number) for number in range(8)]
    assert order.steps_per_epoch == 6
    assert all(len(set(samples)) == 96 for samples in epochs)
    assert len({tuple(samples) for samples in epochs}) == 8
    assert set().union(*epochs) == set(SAMPLES), "the remainder is another in each epoch"


def test_a_step_has_the_same_samples_whatever_was_asked_before():
    in_sequence = SampleOrder(SAMPLES, 16, seed=3)
    expected = [in_sequence.batch(step).tolist() for step in range(20)]
    jumping = SampleOrder(SAMPLES, 16, seed=3)
    for step in (19, 2, 13, 13, 0, 7):
        assert jumping.batch(step).tolist() == expected[step]


def test_neighbouring_seeds_share_no_epoch():
    orders = [SampleOrder(SAMPLES, 16, seed) for seed in (0, 1, 2, 2**63 - 1)]
    assert len({tuple(epoch(order, number)) for order in orders for number in range(4)}) == 16


def test_every_sample_is_equally_likely_at_every_position():
    order = SampleOrder(np.arange(8), 8, seed=0)
    counts = sum(np.eye(8)[order.batch(step)] for step in range(4000))
    assert np.abs(counts - 500).max() < 4 * np.sqrt(4000 * 1 / 8 * 7 / 8)


def test_the_order_is_splitmix64_and_so_the_same_under_any_numpy():
    def mix(*key):
        state = 0
        for part in key:
            state = (state + (part + 1) * 0x9E3779B97F4A7C15) % 2**64
            state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
            state ^= state >> 31
        return state

    assert SampleOrder(np.arange(9), 9, seed=5).batch(2).tolist() == sorted(range(9), key=lambda i: mix(1, 5, 2, i))


def joined(replicas, micro_batch, first_step):
    """Steps 4 to 7, as rows of sample and window, with the replicas' micro-batches side by side."""
    requests = TrainingRequests(SampleOrder(SAMPLES, 16, 0), CROPPING, SIZES, {"label": np.arange(203) % 7}, seed=0)
    streams = [list(requests.between(first_step, 8, Share(rank, replicas, micro_batch))) for rank in range(replicas)]
    parts = [part for together in zip(*streams, strict=True) for part in together]
    return np.vstack([np.column_stack([part.samples, part.targets["label"], part.windows]) for part in parts])[-64:]


@pytest.mark.parametrize(("replicas", "micro_batch", "first_step"), [(1, 2, 0), (2, 4, 4), (8, 1, 3), (8, 2, 4)])
def test_samples_and_augmentation_depend_on_neither_layout_nor_resume(replicas, micro_batch, first_step):
    rows = joined(replicas, micro_batch, first_step)
    assert np.array_equal(rows, joined(1, 16, 0))
    assert np.array_equal(rows[:, 1], rows[:, 0] % 7)


@pytest.mark.parametrize(("count", "replicas", "micro_batch"), [(101, 1, 4), (101, 2, 4), (101, 8, 3), (3, 8, 2)])
def test_scoring_wants_each_sample_once_in_passes_of_one_shape(count, replicas, micro_batch):
    shares = [Share(rank, replicas, micro_batch) for rank in range(replicas)]
    streams = [list(scoring_requests(SAMPLES[:count], CROPPING, SIZES, share)) for share in shares]
    parts = [part for together in zip(*streams, strict=True) for part in together]
    assert {len(part.samples) for part in parts} == {micro_batch}
    assert np.concatenate([part.samples[part.wanted] for part in parts]).tolist() == SAMPLES[:count].tolist()
