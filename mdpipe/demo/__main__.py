"""The demo's entry point."""

from __future__ import annotations

import os
import sys

from mdpipe.demo import _options

_BLAS_THREADS = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def main(arguments: list[str] | None = None) -> int:
    options = _options.parse(arguments)
    if options.model == "mlp":
        os.environ.update(dict.fromkeys(_BLAS_THREADS, "1"))  # read once, as NumPy loads
    try:
        from mdpipe.demo import _run

        return _run.run(options)
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())
