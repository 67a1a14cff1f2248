"""Images with the boxes of the objects in them."""
