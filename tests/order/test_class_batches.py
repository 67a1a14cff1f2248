"""`per_class` gives batches of P classes with K samples each."""

import itertools
import json
import random
from collections import Counter

import keras
import numpy as np
import pytest

import keras_stream as ks
from keras_stream.loader.parent.loader import loader_of
from keras_stream.loader.parent.views import for_scores


def people(sizes, count=4, classes=3, **options):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    options = {"batch_size": count * classes, "per_class": count, "workers": 0, **options}
    return ks.ArraySequence(np.arange(len(labels), dtype=np.int32), labels, **options)


def check_batch(batch, count, classes):
    groups = batch[1].reshape(classes, count)
    assert (groups == groups[:, :1]).all() and len(set(groups[:, 0])) == classes


def on_hosts(total, sizes, **options):
    return [people(sizes, num_shards=total, shard_index=n, **options) for n in range(total)]


def test_even_classes_give_each_sample_once():
    seq = people([8] * 15)
    passes = [np.concatenate([x for x, _ in seq]).tolist() for _ in range(2)]
    assert sorted(passes[0]) == sorted(passes[1]) == list(range(120)) and passes[0] != passes[1]


@pytest.mark.parametrize("balance", [False, True])
def test_every_batch_has_its_classes_on_any_data_and_hosts(balance):
    rng = random.Random(1)
    for _ in range(40):
        count, classes, total = rng.randint(1, 5), rng.randint(2, 6), rng.randint(1, 4)
        sizes = [rng.choice([1, 2, 3, 7, 12, 90]) for _ in range(classes + rng.randint(2, 20))]
        hosts = on_hosts(total, sizes, count=count, classes=classes, balance=balance)
        passes = [list(seq) for seq in hosts]
        assert {len(batches) for batches in passes} == {len(hosts[0])}
        for x, y in itertools.chain(*passes):
            check_batch((x, y), count, classes)
            for own, label in zip(x.reshape(classes, count), y[::count], strict=True):
                assert len(set(own)) == min(count, sizes[label])


def test_hosts_share_each_pass_whatever_their_seeds_and_all_classes_meet():
    sizes = [2, 3, 4, 5, 6, 7, 9, 10] * 3
    hosts = [people(sizes, num_shards=3, shard_index=n, seed=n) for n in range(3)]
    seen, pairs = Counter(), set()
    for _ in range(100):
        shares = [list(seq) for seq in hosts]
        samples = [{sample for x, _ in share for sample in x.tolist()} for share in shares]
        assert len(set().union(*samples)) == sum(map(len, samples))
        seen.update(itertools.chain(*samples))
        for _, y in itertools.chain(*shares):
            pairs.update(itertools.combinations(sorted(set(y.tolist())), 2))
    assert len(seen) == sum(sizes) and min(seen.values()) > 30
    assert len(pairs) > 0.98 * 24 * 23 / 2


def test_large_classes_all_meet_within_a_pass():
    met = Counter(tuple(sorted(set(y.tolist()))) for _, y in people([400] * 6, classes=2))
    assert len(met) == 15 and min(met.values()) > 8


def test_classes_come_by_their_size_or_with_balance_alike():
    sizes = [40, 40, 80, 80, 160, 160]
    for balance, expected in ((False, sizes), (True, [np.mean(sizes)] * 6)):
        counts = np.bincount(np.concatenate([y for _, y in people(sizes, 4, 2, balance=balance)]))
        assert np.abs(counts - expected).max() <= 4


def test_a_class_that_is_too_large_does_not_shorten_the_pass():
    seq = people([1000, 8, 8])
    assert len(seq) == 1016 // 12
    assert np.bincount(np.concatenate([y for _, y in seq])).tolist() == [len(seq) * 4] * 3


def test_a_repeated_sample_is_augmented_anew():
    seq = people([1, 1, 1], augment=lambda x, y, rng: (rng.random(), y))
    assert len(set(seq[0][0])) == 12


def test_it_resumes_exactly():
    sizes = [3, 5, 9, 14] * 5
    seq = people(sizes)
    list(seq)
    loop = iter(seq)
    next(loop), next(loop)
    again = people(sizes, workers=1)
    again.set_state(json.loads(json.dumps(seq.get_state())))
    assert [x.tolist() for x, _ in [*loop, *seq]] == [x.tolist() for x, _ in [*again, *again]]
    with pytest.raises(ValueError, match="`per_class` was 4 and is now 2"):
        people(sizes, count=2).set_state(seq.get_state())


@pytest.mark.filterwarnings("ignore:.*left out of the resumed pass")
@pytest.mark.parametrize("sizes", [[8] * 90, [180] * 4], ids=["many classes", "few"])
def test_it_goes_on_with_other_hardware(sizes):
    seen, state = [], None
    for total, classes, steps in ((2, 4, 5), (3, 4, 2), (2, 2, 3), (1, 3, None)):
        for seq in on_hosts(total, sizes, classes=classes):
            if state:
                seq.set_state(state)
            for batch in itertools.islice(seq, steps):
                check_batch(batch, 4, classes)
                seen += batch[0].tolist()
        state = seq.get_state()
    assert len(set(seen)) == len(seen) >= 720 - 48 - 16 - 12


def test_views_and_joins():
    seq = people([8] * 6)
    assert np.concatenate([x for x, _ in seq.ordered()]).tolist() == list(range(48))
    assert seq.with_options(shuffle=False)[0][0].tolist() == list(range(12))
    check_batch(seq.split(0.25)[0][0], 4, 3)
    check_batch(seq.with_options(per_class=2)[0], 2, 6)
    check_batch(ks.concat(seq, people([4] * 6))[0], 4, 3)
    assert "3 classes with 4 samples each" in repr(seq)


def test_one_of_several_outputs():
    labels = {"person": np.arange(60) % 10, "camera": np.arange(60) % 3}
    seq = ks.ArraySequence(np.arange(60), labels, batch_size=8, per_class={"person": 2}, workers=0)
    for x, y in seq:
        check_batch((x, y["person"]), 2, 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: people([9] * 9, batch_size=30), "multiple such as 32. Received: batch_size=30"),
        (lambda: people([9] * 9, classes=1), "two or more classes"),
        (lambda: people([9] * 2), "needs 3 classes for each batch, but these samples have 2"),
        (lambda: people([9] * 9, shuffle=False), "`per_class` draws samples at random"),
        (lambda: people([9] * 9, per_class=True), "must be an integer"),
        (lambda: people([9] * 9, buckets=2), "Leave one out"),
        (lambda: ks.ArraySequence(np.arange(99), per_class=4), "needs one class per sample"),
        (lambda: ks.mix([people([9] * 9)] * 2, [1, 1]), "would undo the quotas"),
        (lambda: ks.ZipSequence(*[people([9] * 9)] * 2), "cannot be zipped"),
        (lambda: ks.concat(people([9] * 9), people([9] * 9, 2, 6)), "differ in `per_class`"),
    ],
)
def test_what_cannot_be_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.backends
def test_scores_have_each_sample_once_beside_its_class_and_predictions_are_in_order():
    def anchors_with_a_positive(y, _):
        y = keras.ops.reshape(y, (-1, 1))
        same = keras.ops.cast(keras.ops.equal(y, keras.ops.transpose(y)), "float32")
        return keras.ops.cast(keras.ops.sum(same, axis=1) > 1, "float32")

    def number(_, prediction):
        return prediction

    train, validation = people([8] * 40).split(0.5)
    model = keras.Sequential([keras.Input(()), keras.layers.Reshape((1,)), keras.layers.Dense(1)])
    model.set_weights([np.ones((1, 1)), np.zeros(1)])
    model.compile(keras.optimizers.SGD(0.0), "mae", metrics=[anchors_with_a_positive, number])
    logs = model.fit(train, validation_data=validation, verbose=0).history
    in_order = np.concatenate([x for x, _ in validation])
    assert logs["anchors_with_a_positive"] == logs["val_anchors_with_a_positive"] == [1]
    assert logs["val_number"] == pytest.approx([in_order.mean()])
    assert model.predict(validation, verbose=0)[:, 0].tolist() == in_order.tolist()
    other = train.like(np.arange(400, 560, dtype=np.int32), np.arange(160) % 40)
    assert model.evaluate(other, verbose=0, return_dict=True)["anchors_with_a_positive"] == 1


def scored(seq):
    return [batch.values[1] for batch in for_scores(loader_of(seq), keeps_groups=True)]


@pytest.mark.parametrize("total", [1, 2, 5])
def test_hosts_score_whole_groups(total):
    batches = [y for seq in on_hosts(total, [2] * 99, count=2, classes=4) for y in scored(seq)]
    assert np.bincount(np.concatenate(batches)).tolist() == [2] * 99
    assert sum(np.count_nonzero(np.bincount(y) == 1) for y in batches) <= total


def test_scores_spread_the_other_classes_over_the_batches_of_a_large_one():
    assert min(len(set(y)) for y in scored(people([400] + [4] * 20, classes=8))) >= 2


def test_a_view_for_scores_alone_takes_it():
    validation = people([8] * 6, per_class=None).ordered().with_options(per_class=4)
    assert validation[0][0].tolist() == list(range(12))
    for y in scored(validation):
        check_batch((None, y), 4, 3)


def test_a_validation_set_without_partners_is_pointed_out():
    seq = people([5] * 20)
    model = keras.Sequential([keras.Input(()), keras.layers.Identity()])
    model.compile("sgd", "mae")
    with pytest.warns(ks.KerasStreamWarning, match=r"20 of the 20 .* only ones.*groups=seq.labels"):
        model.evaluate(seq.split(0.2)[1], verbose=0)
    held_out = seq.split(0.2, groups=seq.labels)[1]
    assert list(Counter(held_out.labels).values()) == [5] * 4
    assert model.evaluate(held_out, verbose=0) > 0
