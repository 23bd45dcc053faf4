"""Builds the CPU kernels. Everything else is declared in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("services/runtime/draftlane_runtime/backend/cpu/csrc")

setup(
    ext_modules=[
        Extension(
            "draftlane_runtime._kernels",
            sources=sorted(map(str, SOURCES.glob("*.c"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            # These follow the user's CFLAGS, so no setting can let the compiler fuse or reorder arithmetic.
            extra_compile_args=["-O3", "-std=gnu11", "-fno-fast-math", "-ffp-contract=off", "-fvisibility=hidden"],
            libraries=["m", "pthread"],
            # A machine that only runs the coordinator needs no compiler.
            optional=True,
        )
    ]
)
