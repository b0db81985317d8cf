"""How long the runtime lets a chunk take. The tuner and its simulator must assume the same."""

CHUNK_S = 0.016  # a hop costs up to half a millisecond of CPU when its code is out of cache
REMOTE_CHUNK_S = 0.04  # a call through Ray costs about a millisecond
CHUNK_S_PER_WORKER = 0.0015  # bounds the tasks a second that a large pool asks of the supervisor
