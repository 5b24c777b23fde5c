"""Installs Detectron2's Python package from conda-forge's archive, since its makers publish none on PyPI.

The archive's extension is built for another Python and torch. d2agri calls nothing in it, so it is left out.
"""

import asyncio
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rattler import Channel, Client
from rattler.package_streaming import download_and_extract

ARCHIVE = "linux-64/detectron2-0.6-cpu_py312hb2e3543_17.conda"
SHA256 = "dd36f23f76022c9167b60bd8660d040a84f27f6782fdfb24359fad468b661583"

PYPROJECT = """
[project]
name = "detectron2"
version = "0.6"
dependencies = [
    "cloudpickle", "fvcore", "hydra-core", "iopath", "matplotlib", "omegaconf", "pillow", "pycocotools", "tabulate",
    "tensorboard", "termcolor", "tqdm", "yacs",
]
[tool.setuptools]
packages.find.include = ["detectron2*"]
package-data."*" = ["*.yaml"]
"""
EXTENSION_STUB = '''"""Stub for Detectron2's compiled extension."""

from d2agri.compat import absent_extension as __getattr__
'''


def replace_once(path: Path, old: str, new: str) -> None:
    text = path.read_text(encoding="utf-8")
    if old not in text:
        raise SystemExit(f"{path.name} does not contain {old!r}.")
    path.write_text(text.replace(old, new, 1), encoding="utf-8")


def patch_package(package: Path) -> None:
    """Make the extracted package importable without its extension, on the current torch and setuptools."""
    (package / "_C.py").write_text(EXTENSION_STUB)
    replace_once(package / "__init__.py", "from .utils.env", "import d2agri.compat\n\nfrom .utils.env")
    # setuptools no longer has pkg_resources.
    model_zoo_path = package / "model_zoo/model_zoo.py"
    replace_once(model_zoo_path, "import pkg_resources\n", "")
    replace_once(
        model_zoo_path,
        'pkg_resources.resource_filename(\n        "detectron2.model_zoo"',
        "os.path.join(os.path.dirname(__file__)",
    )


async def download_archive(directory: Path) -> None:
    url = f"{Channel('conda-forge').base_url}{ARCHIVE}"
    sha256, _ = await download_and_extract(Client.default_client(), url, directory)
    if sha256.hex() != SHA256:
        raise SystemExit(f"{ARCHIVE} has the SHA-256 {sha256.hex()}, not {SHA256}. Nothing was installed.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        archive = Path(temporary_directory, "archive")
        asyncio.run(download_archive(archive))
        project = archive / "lib/python3.12/site-packages"
        patch_package(project / "detectron2")
        shutil.copy(archive / "info/licenses/LICENSE", project)
        (project / "pyproject.toml").write_text(PYPROJECT)
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", project], check=True)
