from setuptools import Extension, setup

# Optional: with no compiler, or on a CPU other than x86-64, mdpipe installs without it.
# Fusing a multiplication and an addition would move the sample positions away from OpenCV's.
native = Extension(
    "mdpipe._kernels._native",
    ["mdpipe/_kernels/_native.c"],
    extra_compile_args=["-O3", "-ffp-contract=off", "-fno-math-errno"],
    optional=True,
)

setup(ext_modules=[native])
