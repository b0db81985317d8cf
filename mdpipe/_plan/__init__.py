"""A pipeline as frozen data. Every process gets a copy, and none changes it."""
