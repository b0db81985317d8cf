"""An input pipeline for model training that tunes itself."""
