"""Runs the notebooks in a Jupyter kernel, on their own data and on a reader's.

`python -m tests.test_notebooks` refreshes the committed outputs; add `02 05` for only those two.
"""

import os
import re
import sys
import tempfile
import time
from pathlib import Path

import nbformat
import nibabel
import numpy as np
import pytest
import soundfile
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from PIL import Image

import keras_stream as ks
from tests.support.shapes import scenes, voc

FOLDER = Path(__file__).resolve().parents[1] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
MACHINE_PATH = re.compile(r"/(tmp|work|home|root|Users|var|usr|opt)/|site-packages|[A-Z]:\\\\")
NATIVE_LOG = re.compile(
    r"^([IWE]\d{4} |WARNING: All log messages before|To enable the following instructions).*\n?",
    re.MULTILINE,
)
WIPED_BAR = re.compile(r"\r.*")

# Each runs in the kernel, before the notebook's last cell removes its files.
RESULTS = {
    "01": """
assert accuracy > 0.93
assert len(by_file) == validation.num_samples == 359
assert sum(name.split("/")[0] == guess for name, guess in by_file.items()) == round(accuracy * 359)
original = ks.predict(model, validation, verbose=False)
np.testing.assert_array_equal(predictions.values, original.values)
assert [classify(Path(key).read_bytes()) for key in predictions.keys] == list(by_file.values())
""",
    "02": """
assert everything.nbytes > 2**31 and "2GB" in refusal
assert streaming_growth < loading_growth / 2
assert error_after < error_before / 2
""",
    "03": """
assert bands_iou > 0.85 and pairs_iou > 0.75
assert tiles.dtype == np.uint16 and tiles.shape[-1] == 16
""",
    "04": """
assert misread.size == 2 * images[0].size
assert "float64" in diagnosis and "float64" in undeclared
np.testing.assert_array_equal(typed[0][0], images[:32])
assert accuracy > 0.9
np.testing.assert_allclose(served, expected, atol=1e-5)
""",
    "05": """
assert exact > 0.9
assert len({len(text) for text in truths}) > 2
""",
    "06": """
assert child.returncode not in (0, None)
assert identical and len(unbroken_steps) == 192
assert resumed_steps == unbroken_steps[68:]
assert cached["cache_hit_rate"][-1] == 1
assert cached["input_wait"][-1] < uncached["input_wait"][-1]
assert error_after < error_before * 0.7
""",
    "07": """
assert len(truths) == seq.num_samples == 480 and accuracy > 0.9
""",
    "08": """
assert len(truth.imgs) == 150 and at_50 > 0.9 and mean_ap > 0.6
# The file that was painted gives the same score as `coco_truth`.
painted = COCO()
painted.dataset = json.loads(annotations.read_text())
for number, box in enumerate(painted.dataset["annotations"], 1):
    box.update(id=number, iscrowd=0, area=box["bbox"][2] * box["bbox"][3])
painted.createIndex()
second = COCOeval(painted, painted.loadRes(result.to_coco()), "bbox")
second.params.imgIds = [int(Path(key).stem) for key in result.keys]
second.evaluate(), second.accumulate(), second.summarize()
np.testing.assert_allclose(second.stats, scorer.stats)
""",
    "09": """
assert accuracy > 0.9 and bits[-1] < 2.5
""",
    "10": """
assert counted[-1] > 2.5 * counted[0]
assert error < standing_still / 3 and len(notes) == 1
assert len(ahead) == 26 and abs(ahead["value"][0] - y[-1, -1]) < 2
row = ks.predict(model, table.subset([0]), verbose=False).values[0, 0]
np.testing.assert_allclose(visits, row, rtol=1e-5)
""",
    "11": """
from sklearn.metrics import jaccard_score

stored = np.array(Image.open(work / "masks" / Path(maps.keys[0]).with_suffix(".png").name))
from_file = jaccard_score(stored.ravel(), np.load(maps.paths[0]).ravel(), average="macro")
assert scene_iou > 0.9 and abs(from_file - scene_iou) < 0.01
assert 0.0005 < np.mean(stored == 2) < 0.002
assert len(dice) == 3 and np.mean(dice, axis=0).min() > 0.75
for path, scores in zip(written.paths, dice, strict=True):
    ours, true = nibabel.load(path), nibabel.load(work / "labelsTr" / Path(path).name)
    np.testing.assert_allclose(ours.affine, true.affine, atol=1e-4)
    both = true.get_fdata().ravel(), ours.get_fdata().ravel()
    np.testing.assert_allclose(f1_score(*both, average=None)[1:], scores)
""",
}


def execute(path, data=None, check=None):
    """Run a notebook in an empty folder, and see that it leaves nothing behind."""
    notebook = nbformat.read(path, as_version=4)
    if data is not None:
        first = next(cell for cell in notebook.cells if cell.cell_type == "code")
        assert "DATA = None" in first.source
        first.source = first.source.replace("DATA = None", f"DATA = {str(data)!r}")
    if check:
        notebook.cells.insert(-1, nbformat.v4.new_code_cell(check))
    # With no folders to search, "python3" is the running interpreter.
    specs = KernelSpecManager(kernel_dirs=[])
    manager = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=specs)
    client = NotebookClient(notebook, manager, timeout=280, record_timing=False)
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "KERAS_STREAM_CACHE": os.path.join(folder, "cache")}
        environment.pop("HF_HUB_OFFLINE", None)  # One notebook downloads pretrained weights.
        client.execute(cwd=folder, env=environment, cleanup_kc=True)
        assert not os.listdir(folder)
    return notebook


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def save_images(folder, count, rng, suffix="jpg"):
    folder.mkdir(parents=True)
    for n in range(count):
        pixels = rng.integers(0, 256, (150 + n, 200, 3), dtype="uint8")
        Image.fromarray(pixels).save(folder / f"own{n}.{suffix}")


def own_classes(folder, rng):
    for name in ("ash", "elm", "oak"):
        save_images(folder / name, 10, rng)
    return "assert train.class_names == ['ash', 'elm', 'oak'] and len(by_file) == 6"


def own_styles(folder, rng):
    save_images(folder / "photos", 20, rng)
    save_images(folder / "style", 7, rng)
    return "assert len(everything) == 27"


def own_masks(folder, rng):
    save_images(folder / "images", 20, rng)
    (folder / "masks").mkdir()
    for n in range(20):
        mask = rng.integers(0, 3, (150 + n, 200), dtype="uint8")
        Image.fromarray(mask).save(folder / "masks" / f"own{n}.png")
    np.save(folder / "x.npy", rng.random((20, 21, 30, 5), "float32"))
    np.save(folder / "y.npy", rng.integers(0, 6, (20, 21, 30)))
    return "assert tiles.shape[1:] == (21, 30, 5) and pairs.num_samples == 20 and classes == 3"


def own_shards(folder, rng):
    samples = (
        {"image": rng.integers(0, 999, (5, 6, 3), "int16"), "label": n % 3} for n in range(40)
    )
    ks.write_tfrecords(samples, folder, verbose=False)
    return "assert served.shape[1] == 3; np.testing.assert_allclose(served, expected, atol=1e-5)"


def own_recordings(folder, rng):
    folder.mkdir()
    for n in range(30):
        soundfile.write(folder / f"{n}.wav", rng.uniform(-0.5, 0.5, (9000 + 99 * n, 2)), 16000)
        (folder / f"{n}.txt").write_text(["yes", "no", "oh no"][n % 3] + "\n")
    return "assert alphabet == sorted(set('yesoh n')) and seq.num_samples == 30"


def own_photos(folder, rng):
    save_images(folder, 3, rng)
    return "assert identical and len(photos) == 3"


def own_folds(folder, rng):
    own_classes(folder, rng)
    return "assert len(truths) == 30"


def own_boxes(folder, rng):
    folder.mkdir()
    voc(folder, list(scenes(30)))
    return "assert len(seq.class_names) == len(truth.imgs) == 3 and 0 <= mean_ap <= 1"


def own_texts(folder, rng):
    for n in range(20):
        (folder / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        text = " ".join(rng.choice(["tea", "café", "milk"], 99))
        (folder / "ab"[n % 2] / f"{n}.txt").write_text(text, "utf-8")
    return "assert seq.class_names == ['a', 'b'] and bits[-1] < 8"


def own_series(path, rng):
    days = np.datetime64("2024-01-01") + np.arange(900)
    path.write_text("date,value\n" + "".join(f"{day},{rng.normal():.3f}\n" for day in days))
    return "assert windows.num_samples == 900 - 52 - 26 + 1"


def own_scenes_and_scans(folder, rng):
    save_images(folder / "images", 5, rng)
    for name in ("masks", "imagesTr", "labelsTr"):
        (folder / name).mkdir()
    for n in range(5):
        mask = rng.integers(0, 2, (150 + n, 200), dtype="uint8")
        Image.fromarray(mask).save(folder / "masks" / f"own{n}.png")
        shape, affine = (30, 36, 12 + n), np.diag([-2, 2, 3, 1])
        scan = nibabel.Nifti1Image(rng.integers(-200, 400, shape, "int16"), affine)
        labels = nibabel.Nifti1Image(rng.integers(0, 4, shape, "uint8"), affine)
        nibabel.save(scan, folder / "imagesTr" / f"own{n}_0000.nii.gz")
        nibabel.save(labels, folder / "labelsTr" / f"own{n}.nii.gz")
    return "assert predicted.shape[1] == 200 and np.shape(dice) == (1, 3) and len(guess) == 30"


OWN_DATA = {
    "01": own_classes,
    "02": own_styles,
    "03": own_masks,
    "04": own_shards,
    "05": own_recordings,
    "06": own_photos,
    "07": own_folds,
    "08": own_boxes,
    "09": own_texts,
    "10": own_series,
    "11": own_scenes_and_scans,
}

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def test_every_notebook_is_checked():
    assert [path.name[:2] for path in NOTEBOOKS] == list(RESULTS) == list(OWN_DATA)


@pytest.mark.long
@each_notebook
def test_results(path):
    notebook = execute(path, check=RESULTS[path.name[:2]])
    assert any("image/png" in output.get("data", {}) for output in outputs_of(notebook))


@pytest.mark.long
@each_notebook
def test_own_data(path, tmp_path):
    own = tmp_path / ("own.csv" if path.name.startswith("10") else "own")
    check = OWN_DATA[path.name[:2]](own, np.random.default_rng(0))
    before = sorted(tmp_path.rglob("*"))
    execute(path, own, check)
    assert sorted(tmp_path.rglob("*")) == before


@each_notebook
def test_committed_copy(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert path.stat().st_size < 300_000

    outputs = outputs_of(notebook)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output for output in outputs if output.output_type == "error"]
    texts = [cell.source for cell in notebook.cells]
    texts += [output.get("text") or output.data.get("text/plain", "") for output in outputs]
    for text in texts:
        assert not MACHINE_PATH.search(text)
        assert not NATIVE_LOG.search(text)
        assert not re.search("[\r\b\x1b]", text)


def refresh(path):
    """Store new outputs, without TensorFlow's start-up lines and wiped progress bars."""
    notebook = execute(path, check=RESULTS[path.name[:2]])
    del notebook.cells[-2]
    notebook.cells[-1].execution_count -= 1
    notebook.metadata.language_info = {"name": "python"}
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        merged = []
        for output in cell.outputs:
            if "text" in output and merged and merged[-1].get("name") == output.name:
                merged[-1].text += output.text
            else:
                merged.append(output)
        for output in merged:
            if "text" in output:
                output.text = WIPED_BAR.sub("", NATIVE_LOG.sub("", output.text))
        cell.outputs = [output for output in merged if output.get("text") != ""]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in NOTEBOOKS:
        if path.name.startswith(tuple(sys.argv[1:]) or ""):
            start = time.monotonic()
            refresh(path)
            print(f"{path.name}: {time.monotonic() - start:.0f} s", flush=True)
