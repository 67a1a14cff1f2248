"""Local and remote files, and how they are listed."""
