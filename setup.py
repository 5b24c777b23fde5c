"""Builds the `d2agri._C` extension from csrc/ with CMake and Ninja. The metadata is in pyproject.toml."""

import os
import re

from setuptools import find_packages, setup

# Native code from Turing to Blackwell, and PTX for later GPUs.
DEFAULT_CUDA_ARCHITECTURES = "7.5 8.0 9.0 10.0 12.0+PTX"


def get_cuda_architectures() -> str:
    """Return TORCH_CUDA_ARCH_LIST in the syntax of CMAKE_CUDA_ARCHITECTURES: "8.0;9.0+PTX" becomes "80-real;90"."""
    torch_architectures = os.environ.get("TORCH_CUDA_ARCH_LIST") or DEFAULT_CUDA_ARCHITECTURES
    cmake_architectures = []
    for entry in torch_architectures.replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if not match:
            raise SystemExit(
                f"TORCH_CUDA_ARCH_LIST must list compute capabilities, such as '8.6' or '8.0;9.0+PTX', got {entry!r}."
            )
        major, minor, ptx_suffix = match.groups()
        cmake_architectures.append(f"{major}{minor}" if ptx_suffix else f"{major}{minor}-real")
    return ";".join(cmake_architectures)


setup(
    packages=[*find_packages(include=["d2agri*"]), "d2agri.configs"],
    package_dir={"d2agri.configs": "configs"},
    package_data={
        "d2agri": ["py.typed", "reporting/fonts/*", "*/templates/**/*", "shipped/*"],
        "d2agri.configs": ["**/*.yaml"],
    },
    cmake_source_dir="csrc",
    cmake_args=["-GNinja", f"-DCMAKE_CUDA_ARCHITECTURES={get_cuda_architectures()}"],
)
