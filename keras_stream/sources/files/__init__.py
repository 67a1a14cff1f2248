"""What all data with a file for each sample shares: folders, lists and label tables."""
