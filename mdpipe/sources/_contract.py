"""The reader contract's public names. They are defined in a lower layer, where the ops can import them."""

from mdpipe._readers.contract import IndexedReader, SplitReader, Unreadable

__all__ = ["IndexedReader", "SplitReader", "Unreadable"]
