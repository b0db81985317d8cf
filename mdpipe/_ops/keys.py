"""The key that travels with each row: four unsigned 64-bit numbers, in this order."""

HASH = 0  # what its random draws are made from
SOURCE = 1  # the stage that read it
POSITION = 2  # its place in that source's order for the pass, before sharding
INDEX = 3  # its number in the source's data, which messages give

STAGE_MASK = 0xFFFF  # of SOURCE. The other bits are used on the way to a cache: see `cache_rows.py`
