"""The processes of a running pipeline, a folder each. No folder imports another.

They talk through `messages`. The other modules here are used by more than one of them.
"""
