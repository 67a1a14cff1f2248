import inspect
import os

import keras
import numpy as np
import pytest
import soundfile
import soxr

import keras_stream as ks
from tests.support.helpers import stacked
from tests.support.models import pooling_model

ORDERED = {"shuffle": False, "workers": 0}


def tone(frames=4000, rate=8000, channels=1, hertz=440):
    times = np.arange(frames)[:, None] / rate
    return 0.5 * np.sin(2 * np.pi * hertz * times * np.arange(1, channels + 1))


def write(path, samples, rate=8000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **options)
    return path


def one(path, **options):
    return ks.AudioListSequence([path], **ORDERED, **options)[0][0][0]


FORMATS = [
    *(
        (".wav", {"subtype": s})
        for s in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "IMA_ADPCM")
    ),
    (".wav", {"endian": "BIG"}),
    (".wav", {"format": "WAVEX"}),
    (".wav", {"format": "RF64"}),
    (".wav", {"format": "NIST"}),
    (".ogg", {"subtype": "OPUS"}),
    *((suffix, {}) for suffix in (".flac", ".ogg", ".mp3", ".aiff", ".au", ".caf", ".w64", ".voc")),
]


@pytest.mark.parametrize(("suffix", "options"), FORMATS, ids=str)
def test_formats_match_soundfile(tmp_path, suffix, options):
    path = write(tmp_path / f"a{suffix}", tone(channels=2), **options)
    expected = soundfile.SoundFile(path).read(dtype="float32")
    np.testing.assert_array_equal(one(path), expected, strict=True)
    np.testing.assert_allclose(one(path, mono=True)[:, 0], expected.mean(axis=1), atol=1e-6)
    np.testing.assert_array_equal(
        one(path, dtype="int16"), np.rint(expected * 32768).astype("int16"), strict=True
    )


@pytest.mark.parametrize(("suffix", "options"), FORMATS, ids=str)
def test_truncated_files_are_named(tmp_path, suffix, options):
    path = write(tmp_path / f"a{suffix}", tone(80_000), **options)
    good = write(tmp_path / "good.wav", tone())
    for size in (path.stat().st_size - 7, path.stat().st_size // 2, 10, 0):
        os.truncate(path, size)
        with pytest.raises(ValueError, match=f"a{suffix}"):
            ks.AudioListSequence([good, path], **ORDERED)[0]
        if size > 10_000 and suffix != ".flac":  # Also if only the start is read.
            with pytest.raises(ValueError, match=f"a{suffix}"):
                ks.AudioListSequence([good, path], output_sequence_length=9, **ORDERED)[0]


@pytest.mark.parametrize("length", [None, 3000, 6000])
def test_a_folder_matches_keras(tmp_path, length):
    for number, name in enumerate(["b/1.wav", "a/2.WAV", "a/x/3.wav"]):
        write(tmp_path / name, tone(3500 + 300 * number), format="WAV")
    mode = "categorical" if length else "int"  # Keras 3.12 cannot pad beside one-hot labels.
    options = {"shuffle": False, "output_sequence_length": length, "label_mode": mode}
    ours = ks.AudioFolderSequence(str(tmp_path), **options)
    theirs = keras.utils.audio_dataset_from_directory(str(tmp_path), **options)
    assert ours.class_names == theirs.class_names
    for a, b in zip(ours[0], next(iter(theirs)), strict=True):
        np.testing.assert_array_equal(a, b.numpy(), strict=True)
    names = inspect.signature(keras.utils.audio_dataset_from_directory).parameters
    assert set(names) <= set(inspect.signature(ks.AudioFolderSequence).parameters)


def test_mixed_rates_and_channels_are_an_error_even_when_skipping(tmp_path):
    paths = [write(tmp_path / "usual.wav", tone())] * 200
    odd = write(tmp_path / "odd.wav", tone(22050, 44100, channels=2), 44100)
    with pytest.raises(ValueError, match=r"odd.wav' has 44100 Hz.*sampling_rate="):
        ks.AudioListSequence([*paths, odd])
    with pytest.raises(ValueError, match=r"odd.wav.*44100 Hz"):
        list(ks.AudioListSequence([paths[0], odd, *paths], on_error="skip", **ORDERED))
    with pytest.raises(ValueError, match="mono=True"):
        ks.AudioListSequence([*paths, odd], sampling_rate=8000)
    np.testing.assert_allclose(
        one(odd, sampling_rate=8000)[200:-200], tone(channels=2)[200:-200], atol=1e-3
    )


@pytest.mark.parametrize(("suffix", "rate"), [(".wav", None), (".flac", None), (".wav", 11025)])
def test_random_windows_are_parts_of_the_whole(tmp_path, suffix, rate):
    noise = soxr.resample(np.random.default_rng(0).uniform(-0.4, 0.4, 20_000), 4000, 8000)
    path = write(tmp_path / f"a{suffix}", noise)
    whole = one(path, sampling_rate=rate)[:, 0]
    options = {
        "output_sequence_length": 64,
        "random_window": True,
        "sampling_rate": rate,
        "seed": 0,
    }
    data = ks.AudioListSequence([path] * 6, workers=0, **options)
    windows = np.lib.stride_tricks.sliding_window_view(whole, 64)
    errors = [np.abs(windows - window[:, 0]).max(axis=1) for window in stacked([*data, *data])]
    assert max(error.min() for error in errors) < 1e-4
    assert len({error.argmin() for error in errors}) == 12
    np.testing.assert_allclose(data.ordered()[0][0][0, :, 0], whole[:64], atol=1e-4)


def test_a_window_of_a_huge_file_is_read_by_seeking(tmp_path):
    path = write(tmp_path / "a.wav", tone())
    path.write_bytes(path.read_bytes()[:40] + (3 << 30).to_bytes(4, "little"))
    os.truncate(path, 44 + (3 << 30))
    assert one(path, output_sequence_length=100, random_window=True).shape == (100, 1)
    with pytest.raises(ValueError, match="output_sequence_length"):
        one(path)


def test_loud_float_files_are_not_clipped_in_silence(tmp_path):
    path = write(tmp_path / "a.wav", tone() * 4, subtype="FLOAT")
    with pytest.warns(ks.KerasStreamWarning, match="values up to 2"):
        assert one(path).max() == pytest.approx(2, abs=0.01)
    with pytest.raises(ValueError, match="int16 cannot hold"):
        one(path, dtype="int16")


@pytest.mark.backends
def test_varying_lengths_from_a_table_through_fit(tmp_path):
    for number in range(6):
        write(tmp_path / f"{number}.flac", tone(150 if number == 5 else 100))
    (tmp_path / "t.csv").write_text("id,y\n" + "".join(f"{n},0.{n}\n" for n in range(6)))
    data = ks.AudioListSequence.from_table(tmp_path / "t.csv", "id", "y", batch_size=2, **ORDERED)
    assert np.isfinite(pooling_model((None, 1)).fit(data, verbose=0).history["loss"]).all()


def test_public_audio(public_data):
    for path in sorted((public_data / "audio").iterdir()):
        expected = soundfile.read(path, dtype="float32", always_2d=True)[0]
        np.testing.assert_allclose(one(path), expected, atol=1e-6, err_msg=path.name)


def test_spoken_digits_are_learned(public_data):
    def bands(x, y):
        frames = np.lib.stride_tricks.sliding_window_view(x[:, 0], 256)[::128] * np.hanning(256)
        power = (np.abs(np.fft.rfft(frames))[:, :128] ** 2).reshape(-1, 32, 4).sum(axis=2)
        return np.float32(np.log(power / power.max() + 1e-5) / 5 + 1), y

    keras.utils.set_random_seed(0)
    data = ks.AudioFolderSequence(
        public_data / "spoken_digits", output_sequence_length=6400, transform=bands
    )
    train, validation = data.split(0.2)
    layers = [keras.layers.Conv1D(64, 5, activation="relu") for _ in range(2)]
    model = keras.Sequential(
        [*layers, keras.layers.GlobalMaxPooling1D(), keras.layers.Dense(10, "softmax")]
    )
    model.compile(
        keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    model.fit(train, epochs=20, verbose=0)
    assert model.evaluate(validation, verbose=0)[1] > 0.8
