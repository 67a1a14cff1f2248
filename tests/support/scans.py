"""NIfTI files written by nibabel, and SimpleITK's reading of them."""

import nibabel
import numpy as np


def affine_of(spacing=(1, 1, 1), axes=(0, 1, 2), origin=(0, 0, 0)):
    """Negative spacings flip, and `axes` names the direction in which each stored axis runs."""
    affine = np.zeros((4, 4))
    affine[list(axes), range(3)] = spacing
    affine[:, 3] = (*origin, 1)
    return affine


def save_scan(path, voxels, affine=None, kind=nibabel.Nifti1Image, **fields):
    affine = np.eye(4) if affine is None else affine
    image = kind(voxels, affine, dtype=voxels.dtype)
    image.set_qform(affine, 1)
    image.set_sform(affine, 1)
    for name, value in fields.items():
        image.header[name] = value
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(image, path)
    return path


def noise(shape=(7, 6, 5), seed=0, dtype=np.int16, top=1000):
    return np.random.default_rng(seed).integers(0, top, shape).astype(dtype)


def by_simpleitk(path, shape=None, affine=None, nearest=False):
    """The (x, y, z) voxels in RAS, on the file's own grid or on another."""
    import SimpleITK

    image = SimpleITK.ReadImage(str(path), SimpleITK.sitkFloat32)
    image = SimpleITK.DICOMOrient(image, "RAS")
    if affine is not None:
        lps = np.diag([-1, -1, 1]) @ affine[:3]
        spacing = np.linalg.norm(lps[:, :3], axis=0)
        image = SimpleITK.Resample(
            image,
            list(shape[:3]),
            interpolator=SimpleITK.sitkNearestNeighbor if nearest else SimpleITK.sitkLinear,
            outputOrigin=lps[:, 3].tolist(),
            outputSpacing=spacing.tolist(),
            outputDirection=(lps[:, :3] / spacing).ravel().tolist(),
            useNearestNeighborExtrapolator=True,
        )
    return SimpleITK.GetArrayFromImage(image).T
