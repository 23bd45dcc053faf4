"""The CPU kernels, built again with other flags."""

import importlib.util
import subprocess
import sysconfig
from pathlib import Path

from draftlane_runtime.backend.cpu import kernels, packing, program


def use_rebuilt_kernels(folder, monkeypatch, *flags):
    sources = Path(kernels.__file__).with_name("csrc").glob("*.c")
    library = folder / "_kernels.so"
    flags = "-O0", "-ffp-contract=off", "-w", "-shared", "-fPIC", *flags
    subprocess.run(["cc", *flags, "-I", sysconfig.get_path("include"), *sources, "-o", library, "-lm"], check=True)
    rebuilt = importlib.util.module_from_spec(
        importlib.util.spec_from_file_location(f"{folder.name}._kernels", library)
    )
    for module in (kernels, packing, program):
        monkeypatch.setattr(module, "_kernels", rebuilt)
