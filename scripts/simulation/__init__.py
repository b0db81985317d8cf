"""The simulated pipelines and machines that scripts/simulator.py and the tuner's tests run."""
