"""The dataset API."""
