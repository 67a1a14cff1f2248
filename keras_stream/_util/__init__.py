"""Small helpers that know no data and no part of the loader."""
