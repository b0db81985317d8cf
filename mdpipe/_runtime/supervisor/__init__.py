"""The supervisor process: it gives out tasks and slots, watches the workers, and runs the tuner."""
