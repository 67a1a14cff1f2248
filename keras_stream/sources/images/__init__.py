"""Image files, masks, and pairs of them."""
