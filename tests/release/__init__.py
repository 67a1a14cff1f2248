"""What a release gave, which later versions must give too. It uses only the public API."""
