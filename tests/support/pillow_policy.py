"""The operations of RandAugment and TrivialAugmentWide in Pillow, with torchvision's strengths."""

from PIL import Image, ImageEnhance, ImageOps

NAMES = [
    *("identity", "shear_x", "shear_y", "translate_x", "translate_y", "rotate", "brightness"),
    *("color", "contrast", "sharpness", "posterize", "solarize", "autocontrast", "equalize"),
]


def operate(image, name, level, sign=1, wide=False, resample=Image.Resampling.NEAREST, fill=None):
    """`level` is the magnitude from 0 to 1, and `wide` chooses TrivialAugmentWide's strengths."""
    amount = sign * level

    def affine(*inverse):
        return image.transform(
            image.size, Image.Transform.AFFINE, inverse, resample, fillcolor=fill
        )

    match name:
        case "identity":
            return image
        case "shear_x":
            return affine(1, amount * (0.99 if wide else 0.3), 0, 0, 1, 0)
        case "shear_y":
            return affine(1, 0, 0, amount * (0.99 if wide else 0.3), 1, 0)
        case "translate_x":
            return affine(1, 0, -int(amount * (32 if wide else 150 / 331 * image.width)), 0, 1, 0)
        case "translate_y":
            return affine(1, 0, 0, 0, 1, -int(amount * (32 if wide else 150 / 331 * image.height)))
        case "rotate":
            return image.rotate(amount * (135 if wide else 30), resample, fillcolor=fill)
        case "posterize":
            return ImageOps.posterize(image, 8 - round(level * (6 if wide else 4)))
        case "solarize":
            return ImageOps.solarize(image, round(255 * (1 - level), 3))
        case "autocontrast" | "equalize":
            return getattr(ImageOps, name)(image)
    enhancer = getattr(ImageEnhance, name.capitalize())(image)
    return enhancer.enhance(1 + amount * (0.99 if wide else 0.9))
