"""The work itself, shared by all back ends: readers, kernels and randomness."""
