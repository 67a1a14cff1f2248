"""What `random_window` of audio and of video have in common."""

RANDOM_WINDOWS = "Random windows are read anew each time; only `ordered()` views are cached."
"""The caveat of a cache whose source draws windows."""

WINDOW_STREAM = 1
"""The stream of `ReadContext.rng` that places a window, so that `augment` draws other numbers."""
