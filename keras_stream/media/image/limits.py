"""The limit on the pixels of one image or frame, which is checked before any is decoded."""

from keras_stream.errors import DataError, Fix


def check_pixel_limit(height: int, width: int, bands: int, max_pixels: int) -> None:
    if height * width * max(4, bands) > max_pixels * 4:
        of_bands = f" with {bands} bands (4 count as a pixel)" if bands > 4 else ""
        raise DataError(
            f"the image is {height:,} x {width:,} pixels{of_bands}, over the limit of "
            f"{max_pixels:,}.",
            Fix("max_pixels", purpose="with a higher limit if that size is real"),
        )
    if not height or not width:
        raise DataError(f"the image is {height} x {width} pixels; its header is damaged.")
