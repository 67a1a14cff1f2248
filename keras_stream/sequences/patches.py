"""The method that cuts a sequence's scenes into patches."""

from collections.abc import Callable, Sequence
from typing import Self

from keras_stream.bridge.dataset import with_loader
from keras_stream.sequences.views import Views
from keras_stream.sources.patches.source import PatchSource
from keras_stream.sources.patches.view import patches_of


class Patches(Views):
    """The views of a sequence, and among them that of its patches."""

    def patches(
        self, size: int | Sequence[int], per_sample: int = 16, foreground: float = 0
    ) -> Self:
        """Return a view whose samples are patches of these images, arrays or volumes.

        Training draws new patches in each pass, and shuffles them across all scenes. An ordered
        view, and so any score or prediction, is a grid that counts each pixel once. Only the patch
        is read, at the stored resolution unless you asked for a size or a spacing. `transform` and
        `augment` get the patch. A smaller scene is padded, and the padding has the weight 0.

        Args:
            size: The side of a patch, or one for each axis.
            per_sample: How many patches a pass draws from each scene.
            foreground: The share of patches that are centred on a class of the scene's mask. Each
                class but 0 that the scene has is as likely as any other.

        Example:

        ```python
        scenes = ks.ArraySequence(np.zeros((4, 100, 120, 3)), np.ones((4, 100, 120, 1), "uint8"))
        train, validation = scenes.split(0.25)
        assert train.patches(32, per_sample=8, foreground=0.33).num_samples == 3 * 8
        assert validation.patches(32).num_samples == 4 * 4
        ```
        """
        return with_loader(self, patches_of(self._ks_loader, size, per_sample, foreground))

    def _patches_like(self, like: Callable[[Self], Self]) -> Self:
        """The grid over other data, which `like` opens as these scenes are opened."""
        loader = self._ks_loader
        assert loader.cut_from is not None and isinstance(loader.source, PatchSource)
        own = {name: value for name, value in vars(loader.options).items() if name != "pad_value"}
        scenes = like(with_loader(self, loader.cut_from.view(**own)))
        return with_loader(scenes, patches_of(scenes._ks_loader, *loader.source.cuts))
