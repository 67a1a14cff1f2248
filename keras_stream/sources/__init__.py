"""Sample number to sample: listing, indexing and opening files."""
