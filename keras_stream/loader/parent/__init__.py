"""What runs in the training process: views, passes, state, and asking the workers."""
