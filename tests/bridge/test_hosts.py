"""Shares, and two real processes on loopback under each engine."""

import contextlib
import itertools
import json
import signal
import socket

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_stream as ks
from tests.support.helpers import Numbered, ids, image_folder, run_script, stacked, start_script


def hosts(count, total, **options):
    return [
        ks.StreamSequence(
            Numbered(count), num_shards=total, shard_index=n, seed=n, workers=0, **options
        )
        for n in range(total)
    ]


@pytest.mark.parametrize("total", [2, 3, 5])
@pytest.mark.parametrize("batch_size", [2, 4])
def test_shares_are_disjoint_complete_and_equally_long_whatever_the_seeds(total, batch_size):
    for count in range(2 * total, 40):
        passes = [list(data) for data in hosts(count, total, batch_size=batch_size)]
        assert len(set(map(len, passes))) == 1
        assert all(0 < len(x) <= batch_size for batches in passes for x, _ in batches)
        assert sorted(number for batches in passes for number in ids(batches)) == list(range(count))


def test_a_remainder_that_cannot_be_shared_is_reported():
    with pytest.warns(ks.KerasStreamWarning, match="1 of 7 samples are left out"):
        assert [len(list(data)) for data in hosts(7, 2, batch_size=1)] == [3, 3]
    with pytest.raises(ValueError, match="2 samples over 3 hosts"):
        hosts(2, 3)
    with pytest.raises(ValueError, match="go together"):
        ks.StreamSequence(Numbered(3), num_shards=2)


def test_hosts_that_list_files_in_another_order_do_not_overlap(tmp_path):
    paths = sorted(image_folder(tmp_path, {".": 9}).iterdir())
    shards = ks.write_tfrecords(({"n": n} for n in range(9)), tmp_path / "s", shard_size=600)
    images, records = [], []
    for host, step in enumerate((1, -1)):
        share = {"num_shards": 2, "shard_index": host, "workers": 0}
        images += ks.ImageListSequence(paths[::step], **share).file_paths
        records += stacked(ks.TFRecordSequence(shards[::step], "n", **share)).tolist()
    assert (sorted(images), sorted(records)) == (list(map(str, paths)), list(range(9)))


def test_to_tf_dataset_has_static_shapes_and_a_cardinality():
    data = ks.StreamSequence(
        Numbered(10, 3), batch_size=4, drop_remainder=True, workers=1
    ).to_tf_dataset()
    assert data.element_spec == (tf.TensorSpec((4, 3), tf.float32), tf.TensorSpec((4,), tf.int32))
    assert data.cardinality() == 2
    assert ids(data) != ids(data)
    ragged = [({"v": np.ones((n // 9 + 1, 2)), "t": "a"},) for n in range(10)]
    data = ks.StreamSequence(
        ragged, batch_size=4, shuffle=False, pad_to_largest=True, workers=0
    ).to_tf_dataset()
    assert [x["v"].shape for (x,) in data] == [(4, 1, 2), (4, 1, 2), (2, 2, 2)]


def test_a_loop_over_to_tf_dataset_goes_on_from_a_state():
    first = ks.StreamSequence(Numbered(40), batch_size=4, workers=0)
    seen = ids(itertools.islice(first, 4))
    later = first.with_options(batch_size=10)
    too_early = later.to_tf_dataset()
    later.set_state(first.get_state())
    with pytest.raises(tf.errors.OpError, match="Call `set_state` before"):
        list(too_early)
    data = later.to_tf_dataset()
    assert sorted(seen + ids(data)) == sorted(ids(data)) == list(range(40))
    assert later.get_state()["pass"] == 2
    batches = iter(first.to_tf_dataset())
    next(batches)
    with pytest.raises(ValueError, match="has read ahead"):
        first.get_state()


COMMON = """
    import json, os, sys, warnings
    rank, port, total = int(sys.argv[1]), sys.argv[2], int(os.environ["HOSTS"])
    {set_up}
    import keras, numpy as np
    import keras_stream as ks
    from keras_stream.bridge.reading import current_read
    from tests.support.helpers import Numbered

    class Noting(ks.StreamSequence):
        asked = []
        def __getitem__(self, index):
            batch = super().__getitem__(index)
            if not current_read.get().is_probe:
                self.asked.append(batch[0][:, 0].astype(int).tolist())
            return batch

    def network():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        model.set_weights([np.zeros((1, 1))])
        return model

    def refusal(run):
        try:
            run(ks.StreamSequence(Numbered(20 + rank), batch_size=4, workers=0))
        except ValueError as error:
            return str(error)

    data = Noting(Numbered(25), batch_size=4, workers=1)
    with warnings.catch_warnings(record=True) as caught:
        {train}
    print(json.dumps(dict(
        steps=steps, batches=Noting.asked[-2 * steps :], weight=float(model.get_weights()[0][0, 0]),
        warned=" ".join(str(warning.message) for warning in caught), refusal=refused,
    )))
"""
ENGINES = {
    "jax": (
        """import jax
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        f"127.0.0.1:{port}", total, rank, coordinator_bind_address=f"127.0.0.1:{port}",
        cluster_detection_method="deactivate",
    )""",
        """keras.distribution.set_distribution(keras.distribution.DataParallel())
        model = network()
        model.compile(keras.optimizers.SGD(1e-4), "mse")
        model.fit(data, verbose=0)
        model.fit(data, verbose=0, callbacks=[ks.callbacks.Resume(data, "backup", 1)])
        spare = network()
        spare.compile("sgd", "mse")
        steps, refused = len(data), refusal(lambda other: spare.fit(other, verbose=0))""",
    ),
    "torch": (
        """import torch, torch.distributed as dist
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    meeting = f"file://{os.getcwd()}/meeting"
    dist.init_process_group("gloo", meeting, rank=rank, world_size=total)""",
        """model = network()
        model.compile(keras.optimizers.SGD(1e-4), "mse")
        fits = hasattr(model, "ddp_model")  # Older Keras does not average gradients in `fit`.
        if fits:
            model.fit(data, verbose=0)
        parallel = model.ddp_model if fits else torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(parallel.parameters(), 1e-4)
        for x, y in [batch for _ in range(2 - fits) for batch in data]:
            optimizer.zero_grad()
            ((parallel(torch.tensor(x))[:, 0] - torch.tensor(y)) ** 2).mean().backward()
            optimizer.step()
        steps, refused = len(data), refusal(list)
        dist.barrier()""",
    ),
    "tensorflow": (
        """cluster = {"worker": [f"127.0.0.1:{port}", f"127.0.0.1:{sys.argv[3]}"]}
    task = {"type": "worker", "index": rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    import tensorflow as tf
    strategy = tf.distribute.MultiWorkerMirroredStrategy()""",
        """with strategy.scope():
            model, dataset = network(), data.to_tf_dataset()
            optimizer = keras.optimizers.SGD(1e-4)
            optimizer.build(model.trainable_variables)
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x)[:, 0] - tf.cast(y, "float32")) ** 2) / 2
            optimizer.apply(tape.gradient(loss, model.trainable_variables))
        run = tf.function(lambda batch: strategy.run(step, batch), reduce_retracing=True)
        for _ in range(2):
            for batch in dataset:
                run(batch)
        steps = int(dataset.cardinality)
        later = ks.StreamSequence(Numbered(25), batch_size=4, workers=0)
        later.set_state({**data.get_state(), "step": steps - 1})
        assert len(list(later.to_tf_dataset(strategy))) == 1 and later.get_state()["pass"] == 3
        refused = refusal(lambda other: other.to_tf_dataset(strategy))""",
    ),
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def running_hosts(folder, backend, code, total=2, **env):
    ports, code = (free_port(), free_port()), code.replace("{set_up}", ENGINES[backend][0])
    (folder / "meeting").unlink(missing_ok=True)
    env.update(KERAS_BACKEND=backend, HOSTS=str(total))
    runs = [start_script(folder, code, rank, *ports, env=env) for rank in range(total)]
    try:
        yield runs
    finally:
        for run in runs:
            run.kill()
            run.communicate()


def reports_of(runs):
    outputs = [run.communicate(timeout=150) for run in runs]
    assert [run.returncode for run in runs] == [0] * len(runs), outputs
    return [json.loads(output.splitlines()[-1]) for output, _ in outputs]


FITS_ON_MANY_HOSTS = hasattr(keras.distribution.DataParallel, "num_data_shards")


@pytest.mark.parametrize("backend", ENGINES)
def test_two_processes(tmp_path, backend):
    if backend == "jax" and not FITS_ON_MANY_HOSTS:
        pytest.skip("this Keras cannot shard a PyDataset")
    with running_hosts(tmp_path, backend, COMMON.replace("{train}", ENGINES[backend][1])) as runs:
        one, two = reports_of(runs)
    steps, equal_sizes = one["steps"], backend == "jax"
    assert steps == two["steps"] == (3 if equal_sizes else 4)
    weight = 0.0
    for at in (0, steps):
        seen = [
            n for host in (one, two) for batch in host["batches"][at : at + steps] for n in batch
        ]
        assert len(set(seen)) == len(seen) == 25 - equal_sizes
    for pair in zip(one["batches"], two["batches"], strict=True):
        weight -= 1e-4 * np.mean(
            [np.mean(2 * x * (weight * x - x % 3)) for x in map(np.array, pair)]
        )
    assert one["weight"] == two["weight"] == pytest.approx(weight, rel=1e-4)
    assert ("1 of 25 samples are left out" in one["warned"]) == equal_sizes
    assert "hosts disagree" in f"{one['refusal']}{two['refusal']}"


RESUMING = """
    import json, os, signal, sys, time
    rank, port, total = int(sys.argv[1]), sys.argv[2], int(os.environ["HOSTS"])
    {set_up}
    import keras
    import keras_stream as ks
    from tests.support.helpers import Numbered
    if keras.backend.backend() == "jax":
        keras.distribution.set_distribution(keras.distribution.DataParallel())

    def train(folder, *callbacks):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(4), keras.layers.Dropout(0.3), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((1,)), *layers])
        model.compile("adam", "mse")
        data = ks.StreamSequence(Numbered(40), batch_size=4, workers=0)
        steps = []
        noting = keras.callbacks.LambdaCallback(on_batch_end=lambda *_, **__: steps.append(1))
        resume = ks.callbacks.Resume(data, folder, 1)
        model.fit(data, epochs=2, verbose=0, callbacks=[*callbacks, resume, noting])
        return len(steps), [weights.tolist() for weights in model.get_weights()]

    class Dies(keras.callbacks.Callback):
        # Host 0 dies before it has saved step 8, and only once host 1 has.
        def on_train_batch_end(self, batch, logs=None):
            if rank == 0 and os.path.exists("backup/host0-step7.zip"):
                while not os.path.exists("backup/host1-step8.zip"):
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGKILL)

    if os.environ.get("DIES"):
        train("backup", Dies())
    print(json.dumps([train("backup"), train("unbroken")]))
"""


@pytest.mark.skipif(not FITS_ON_MANY_HOSTS, reason="this Keras cannot fit on many hosts")
@pytest.mark.long
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_hosts_that_were_killed_one_save_apart_resume_together(tmp_path, backend):
    with running_hosts(tmp_path, backend, RESUMING, DIES="1") as runs:
        assert runs[0].wait(150) == -signal.SIGKILL, runs[0].communicate()
    with running_hosts(tmp_path, backend, RESUMING) as runs:
        reports = reports_of(runs)
    weights = reports[0][1][1]
    assert reports == [[[3, weights], [10, weights]]] * 2


MOVING = """
    import json, os, sys, warnings
    rank, port, total = int(sys.argv[1]), sys.argv[2], int(os.environ["HOSTS"])
    {set_up}
    import keras, numpy as np
    import keras_stream as ks
    from keras_stream.bridge.hosts import gather
    from keras_stream.bridge.reading import current_read
    from keras_stream.loader.parent.loader import loader_of
    from tests.support.helpers import Numbered
    if keras.backend.backend() == "jax":
        keras.distribution.set_distribution(keras.distribution.DataParallel())

    class Noting(ks.StreamSequence):
        batches = []
        def __getitem__(self, index):
            batch = super().__getitem__(index)
            if not current_read.get().is_probe:
                self.batches.append(batch[0][:, 0].astype(int).tolist())
            return batch

    class Preempted(Exception):
        pass

    class Steps(keras.callbacks.Callback):
        taken = 0
        def on_train_batch_begin(self, batch, logs=None):
            if self.taken == int(os.environ["STEPS"]):
                raise Preempted
            self.taken += 1

    data = Noting(Numbered(61), batch_size=int(os.environ["BATCH"]), seed=rank, workers=0)
    keras.utils.set_random_seed(total)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([np.zeros((1, 1))])
    model.compile(keras.optimizers.SGD(1e-4), "mse")
    steps, resume, weight = Steps(), ks.callbacks.Resume(data, "backup", 1), None
    with warnings.catch_warnings(record=True) as caught:
        try:
            model.fit(data, epochs=2, verbose=0, callbacks=[resume, steps])
            weight = float(model.get_weights()[0][0, 0])
        except Preempted:
            gather(loader_of(data).hosts, [0])
    warned = " ".join(str(warning.message) for warning in caught)
    print(json.dumps(dict(batches=Noting.batches[: steps.taken], weight=weight, warned=warned)))
"""


@pytest.mark.skipif(not FITS_ON_MANY_HOSTS, reason="this Keras cannot fit on many hosts")
@pytest.mark.parametrize("backend", [pytest.param("jax", marks=pytest.mark.long), "torch"])
def test_a_pass_goes_from_two_hosts_to_three_to_one(tmp_path, backend):
    steps = []
    for total, batch_size, most in ((2, 4, 3), (3, 2, 2), (1, 5, -1)):
        options = {"BATCH": str(batch_size), "STEPS": str(most)}
        with running_hosts(tmp_path, backend, MOVING, total, **options) as runs:
            reports = reports_of(runs)
        steps += zip(*(report["batches"] for report in reports), strict=True)
        is_reported = "1 of 61 samples are left out of the resumed pass" in reports[0]["warned"]
        assert is_reported == (backend == "jax" and total == 3)
    seen = [number for step in steps for batch in step for number in batch]
    assert sorted(seen[:61]) == sorted(seen[61:]) == list(range(61))
    weight = 0.0
    for step in steps:
        x = np.concatenate(step)
        weight -= 1e-4 * np.mean(2 * x * (weight * x - x % 3))
    assert reports[0]["weight"] == pytest.approx(weight, rel=1e-3)
    assert not list((tmp_path / "backup").iterdir())


def test_fit_under_a_mirrored_strategy(tmp_path):
    code = """
        import tensorflow as tf
        cpu = tf.config.list_physical_devices("CPU")[0]
        two = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, two)
        import keras
        import keras_stream as ks
        from tests.support.helpers import Numbered
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
            class Total(keras.metrics.Sum):
                def update_state(self, y, prediction, sample_weight=None):
                    super().update_state(y)
            model.compile(keras.optimizers.SGD(1e-5), "mse", metrics=[Total(name="total")])
        data = ks.StreamSequence(Numbered(22, classes=99), batch_size=4).to_tf_dataset()
        print(model.fit(data, epochs=2, shuffle=False, verbose=0).history["total"])
        from tests.bridge import test_padded_scores as padded
        with model.distribute_strategy.scope():
            model = padded.passing((None, 3), padded.SPARSE, metrics=["accuracy"])
        data = padded.tagged(padded.TAGS[:4], padded.CHANCES[:4], batch_size=4).to_tf_dataset()
        print(round(model.fit(data, verbose=0).history["accuracy"][0], 4))
    """
    totals, accuracy = run_script(tmp_path, code, env={"KERAS_BACKEND": "tensorflow"}).splitlines()
    assert totals == "[231.0, 231.0]"
    from tests.bridge.test_padded_scores import ALL_CHANCES, ALL_TAGS

    assert float(accuracy) == round((ALL_CHANCES.argmax(axis=1) == ALL_TAGS)[:13].mean(), 4)


def test_zips_with_different_seeds_do_not_overlap():
    sides = [ks.ArraySequence(np.arange(count)) for count in (20, 3)]
    zips = [ks.ZipSequence(*sides, num_shards=2, shard_index=host, seed=host) for host in range(2)]
    assert sorted(np.concatenate([long for data in zips for ((long, _),) in data])) == list(
        range(20)
    )
