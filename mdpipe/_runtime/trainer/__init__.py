"""What runs in the training process: starting a pipeline, reading its rows, and keeping its position."""
