"""`StreamSequence` outside `fit`: order, batches, options and views."""

import copy
import pickle

import keras
import numpy as np
import pytest

import keras_stream as ks
from tests.support.helpers import Numbered, as_bytes, ids, stacked

LARGE = 20_000  # Floats per sample, so that batches travel in shared memory.


def inline(source, **options):
    return ks.StreamSequence(source, workers=0, **options)


def noise(x, y, rng):
    return x + rng.random(x.shape, np.float32), y


def test_a_for_loop_reshuffles_each_time(any_workers):
    data = ks.StreamSequence(Numbered(50), batch_size=8, **any_workers)
    first, second = ids(data), ids(data)
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second
    assert (len(data), data.num_samples) == (7, 50)


def test_same_seed_same_bytes_for_any_workers(any_workers):
    options = {"batch_size": 4, "seed": 5, "augment": noise}
    data = ks.StreamSequence(Numbered(22, LARGE), **options, **any_workers)
    reference = inline(Numbered(22, LARGE), **options)
    for _ in range(2):
        assert as_bytes(data) == as_bytes(reference)


def test_seeds_give_unrelated_passes():
    one, two = inline(Numbered(50), seed=1), inline(Numbered(50), seed=2)
    assert len({tuple(ids(data)) for data in (one, one, two, two)}) == 4


def test_no_seed_follows_keras():
    orders = []
    for seed in (3, 3, 4):
        keras.utils.set_random_seed(seed)
        orders.append(ids(inline(Numbered(50))))
    assert orders[0] == orders[1] != orders[2]


def test_augment_depends_on_seed_pass_and_sample_only():
    def by_sample(data):
        return np.sort(stacked(data)[:, 0]).tolist()

    small, large = (inline(Numbered(12), seed=1, augment=noise, batch_size=n) for n in (3, 5))
    first = by_sample(small)
    assert first == by_sample(large) != by_sample(small)
    assert len({value % 1 for value in first}) == 12
    assert by_sample(small.ordered()) == list(range(12))


def test_unshuffled_indexing_in_any_order(any_workers):
    data = ks.StreamSequence(Numbered(22), batch_size=4, shuffle=False, **any_workers)
    for index in (3, 0, 5, 5, 1, np.int64(2), 4, -1):
        assert ids([data[index]]) == list(range(22))[index % 6 * 4 :][:4]
    with pytest.raises(IndexError, match="no batch 6"):
        data[6]
    with pytest.raises(TypeError, match="batch number"):
        data[1:3]


def test_shuffled_indexing_is_stable_until_the_epoch_ends():
    data = inline(Numbered(20), batch_size=4)
    first = ids(data[i] for i in range(5))
    assert ids(data[i] for i in range(5)) == first
    data.on_epoch_end()
    second = ids(data[i] for i in range(5))
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second


def test_interleaved_iterations_each_get_a_whole_pass():
    data = ks.StreamSequence(Numbered(40), batch_size=4, workers=2)
    left, right = zip(*zip(data, data, strict=True), strict=True)
    assert sorted(ids(left)) == sorted(ids(right)) == list(range(40))


def test_drop_remainder_drops_different_samples_each_pass():
    data = inline(Numbered(23), batch_size=5, drop_remainder=True, seed=0)
    passes = [frozenset(ids(data)) for _ in range(3)]
    assert [len(one) for one in passes] == [20] * 3
    assert len(set(passes)) == 3


def test_batches_never_change_after_they_are_handed_out(any_workers):
    data = ks.StreamSequence(Numbered(120, LARGE), batch_size=2, shuffle=False, **any_workers)
    views = [x[1:, 5:] for x, _ in data]
    for _ in data:
        pass
    data.close()
    assert all((view == 2 * number + 1).all() for number, view in enumerate(views))


def test_buffers_are_aligned_and_recycled(any_workers):
    data = ks.StreamSequence(Numbered(400, LARGE), batch_size=2, **any_workers)
    addresses = {x.ctypes.data for x, _ in data}
    assert all(address % 64 == 0 for address in addresses)
    assert len(addresses) < 30


def test_functions_that_work_in_place_reach_neither_the_source_nor_the_target():
    def spoil(x, y, rng):
        x += 1
        return x, y

    samples = [(np.zeros(2),) for _ in range(4)]
    data = inline(samples, transform=lambda x, y: (x, x), augment=spoil)
    for _ in range(2):
        x, y = next(iter(data))
        assert (x == 1).all()
        assert (y == 0).all()


@pytest.mark.parametrize("dtype", ["bool", "int8", ">u2", "uint64", "float16", ">f8", "complex64"])
def test_dtypes_are_kept(dtype):
    values = np.asfortranarray(np.arange(24).reshape(2, 3, 4).astype(dtype))
    (x,) = inline(values, shuffle=False)[0]
    assert x.dtype == np.dtype(dtype).newbyteorder("=")
    np.testing.assert_array_equal(x, values)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ((np.float32([300.5]), 0), "dtype of x: uint8 for '0', but float32 for '1'"),
        ((np.uint8([1]), 0.5), "dtype of y: int64 for '0', but float64 for '1'"),
        ((np.uint8([1, 2]), 0), r"shape of x: \(1,\) for '0', but \(2,\) for '1'"),
        ((np.uint8(1), 0), "same number of axes"),
        ((np.uint8([1]),), "differ in the parts"),
        ((np.uint8([1]), 2**70), "y must be an array of numbers"),
        ((np.ma.masked_all(1, np.uint8), 0), "masked array"),
        ((None, 0), "x is None"),
        ([np.uint8([1]), 0], "must return a tuple"),
    ],
)
def test_samples_that_do_not_fit_together_are_refused(second, message):
    with pytest.raises(ValueError, match=message):
        inline([(np.uint8([1]), 0), second], shuffle=False)[0]


def test_a_dtype_that_changes_between_batches_is_refused():
    with pytest.raises(ValueError, match=r"y as float64, but earlier batches had .*y as int64"):
        list(inline([(0, 1), (0, 1.5)], batch_size=1, shuffle=False))


def test_padding_is_zero_but_minus_one_for_signed_labels():
    samples = [(np.ones((n, 4 - n), np.int32), np.ones(n, np.int32)) for n in (1, 2)]
    x, y = inline(samples, shuffle=False, pad_to_largest=True)[0]
    assert x.tolist() == [[[1, 1, 1], [0, 0, 0]], [[1, 1, 0], [1, 1, 0]]]
    assert y.tolist() == [[1, -1], [1, 1]]


def test_batch_size_none_gives_single_samples():
    x, y = inline(Numbered(5, 2), batch_size=None, shuffle=False)[4]
    assert (x.tolist(), y) == ([4, 4], 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "`batch_size` must be an integer of at least 1"),
        ({"batch_size": 2.5}, "batch_size=2.5"),
        ({"seed": -1}, "seed=-1"),
        ({"workers": "all"}, 'or "auto"'),
        ({"workers": 10_000}, "at most 256"),
        ({"shuffle": "no"}, "True or False"),
        ({"on_error": "ignore"}, r"\['raise', 'skip'\]"),
        ({"transform": lambda x: x}, r"fn\(x, y\)"),
        ({"augment": lambda x, y: (x, y)}, r"fn\(x, y, rng\)"),
        ({"batchsize": 3}, "Did you mean 'batch_size'"),
        ({"batch_size": 9, "drop_remainder": True}, "leaves no batch"),
        ({"timeout": 0}, "positive number"),
        ({"timeout": 1, "workers": 0}, "needs workers"),
    ],
)
def test_bad_options_fail_in_the_constructor(options, message):
    with pytest.raises(ValueError, match=message) as caught:
        ks.StreamSequence(Numbered(5), **options)
    assert isinstance(caught.value, ks.KerasStreamError)


def test_bad_sources_are_refused_with_the_way_out():
    cases = [
        (inline(Numbered(3)), "To convert it"),
        ("photos", "ImageFolderSequence"),
        ((np.zeros(3), np.zeros(3)), "ArraySequence"),
        (iter([1]), "__len__"),
        ([], "no samples"),
    ]
    for source, message in cases:
        with pytest.raises(ValueError, match=message):
            ks.StreamSequence(source)


def test_a_transform_must_return_a_pair_even_when_skipping():
    with pytest.raises(ValueError, match=r"must return \(x, y\)"):
        inline(Numbered(4), transform=lambda x, y: x, on_error="skip")[0]


def test_keras_queue_stays_off():
    data = ks.StreamSequence(Numbered(5), workers=3, max_queue_size=5)
    assert isinstance(data, keras.utils.Sequence)
    assert (data.workers, data.use_multiprocessing) == (0, False)
    assert (data.num_workers, data.max_queue_size) == (3, 5)
    for name in ("workers", "use_multiprocessing"):
        with pytest.raises(AttributeError, match="with_options"):
            setattr(data, name, 2)


def test_copies_carry_on_with_the_next_pass():
    data = ks.StreamSequence(Numbered(20), workers=1)
    list(data)
    copies = [copy.deepcopy(data), pickle.loads(pickle.dumps(data))]
    assert ids(copies[0]) == ids(copies[1]) == ids(data)


def test_class_weights_even_out_the_classes():
    source = Numbered(12)
    source.labels = np.int32([0] * 9 + [2] * 3)
    assert inline(source).class_weights() == pytest.approx({0: 12 / 18, 2: 2.0})
    with pytest.raises(ValueError, match="`labels` attribute"):
        inline([(1.0, 2)]).class_weights()


def test_huge_python_integers_are_not_rounded():
    assert inline([([2**63 + 1, 1],)])[0][0].tolist() == [[2**63 + 1, 1]]
