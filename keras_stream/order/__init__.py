"""Which samples make batch k: shuffles, buckets, zips, splits and host shares."""
