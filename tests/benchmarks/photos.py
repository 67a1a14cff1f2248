"""Photo folders for the benchmarks."""

import itertools

import keras_stream as ks

SIZE = (224, 224)


def originals(settings):
    paths = (p for p in sorted(settings.photos.rglob("*")) if p.suffix.lower() in (".jpg", ".jpeg"))
    return [path.resolve() for path in paths] or exit(
        f"No JPEGs in {settings.photos}: pass --photos."
    )


def linked(folder, files, count, classes=10):
    """`count` links to `files`, a folder per class."""
    if not folder.exists():
        for number, file in zip(range(count), itertools.cycle(files)):
            (folder / f"class{number % classes}").mkdir(parents=True, exist_ok=True)
            (folder / f"class{number % classes}" / f"photo_{number:07}{file.suffix}").symlink_to(
                file
            )
    return folder


def photo_folder(settings, count=4000):
    return linked(settings.scratch / f"photos{count}", originals(settings), count)


def ours(folder, **options):
    return ks.ImageFolderSequence(folder, verbose=False, **{"image_size": SIZE, **options})


def files_and_labels(folder):
    listing = ours(folder, workers=0)
    return listing.file_paths, listing.labels
