"""The work of the built-in transforms, and the compiler that runs several of them over a chunk."""

from mdpipe._kernels.chain import Chain
from mdpipe._kernels.decode import decode_image, prepare_decode
from mdpipe._kernels.transform import Transform, compile_chain, flatten, is_builtin

__all__ = [
    "Chain",
    "Transform",
    "compile_chain",
    "decode_image",
    "flatten",
    "is_builtin",
    "prepare_decode",
]
