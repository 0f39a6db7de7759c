"""Backends that others wrote, each in the environment that it needs. None needs a GPU.

They are installed once into GREENPROOF_BACKENDS, by default a folder in the session's environment.
"""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HOME = Path(os.environ.get("GREENPROOF_BACKENDS") or Path(sys.prefix, "backends"))
SYSTEM_DRIVER = Path("/usr/share/vulkan/icd.d/lvp_icd.x86_64.json")
USE_TORCHAX = "import torchax\ntorchax.enable_globally()\ntorchax.enable_accuracy_mode()\n"


def installed(name, packages, *pip_commands):
    prefix = HOME / name
    if not (prefix / "complete").exists():
        create = ["micromamba", "create", "--yes", "--quiet", "-c", "conda-forge", "-p", prefix]
        subprocess.run([*create, *packages], check=True, timeout=1800)
        for words in pip_commands:
            subprocess.run([prefix / "bin/pip", "install", "-q", *words], check=True, timeout=1800)
        (prefix / "complete").touch()
    return prefix


@dataclass
class Judged:
    """A quick run of the core suite."""

    python: Path
    variables: dict
    folder: Path

    def __call__(self, *words):
        paths = os.pathsep.join(map(str, [ROOT / "reference", ROOT / "suite", self.folder]))
        variables = os.environ | {"PYTHONPATH": paths, "LP_NUM_THREADS": "1"} | self.variables
        command = [self.python, *words]
        return subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True, timeout=3600
        )

    def judge(self, *words):
        self.done = self("-m", "greenproof", "run", "--out", ".", *words)
        assert (self.folder / "run.json").exists(), self.done.stderr
        self.run = json.loads((self.folder / "run.json").read_text())
        return self


@pytest.fixture(scope="session")
def new_driver():
    prefix = installed("mesa26", ["mesa-lavapipe=26.2"])
    return {"VK_ICD_FILENAMES": str(prefix / "share/vulkan/icd.d" / SYSTEM_DRIVER.name)}


@pytest.fixture(scope="session")
def older_python():
    packages = ["python=3.12", "pytorch=2.9.1=cpu_generic*", "numpy", "pytest", "pip"]
    backends = ["--no-deps", "torch-webgpu==0.0.1", "torchax==0.0.13"]
    return installed("py312", packages, backends, ["jax", "flax"]) / "bin/python"


@pytest.fixture(scope="session")
def mesa_22(tmp_path_factory):
    variables = {"VK_ICD_FILENAMES": str(SYSTEM_DRIVER)}
    judged = Judged(sys.executable, variables, tmp_path_factory.mktemp("mesa_22"))
    assert "Mesa 22." in judged("-m", "greenproof", "doctor", "--import", "torchvulkan").stdout, (
        "this needs Debian 12's mesa-vulkan-drivers and vulkan-tools"
    )
    return judged.judge("--device", "vulkan")


@pytest.fixture(scope="session")
def mesa_26(tmp_path_factory, new_driver, mesa_22):
    judged = Judged(sys.executable, new_driver, tmp_path_factory.mktemp("mesa_26"))
    return judged.judge("--device", "vulkan", "--baseline", mesa_22.folder)


@pytest.fixture(scope="session")
def webgpu(tmp_path_factory, new_driver, older_python):
    judged = Judged(older_python, new_driver, tmp_path_factory.mktemp("webgpu"))
    return judged.judge("--import", "torch_webgpu", "--device", "webgpu")


@pytest.fixture(scope="session")
def torchax(tmp_path_factory, older_python):
    """JAX compiles each case, so only some ops are tried."""
    variables = {"JAX_PLATFORMS": "cpu", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    judged = Judged(older_python, variables, tmp_path_factory.mktemp("torchax"))
    (judged.folder / "use_torchax.py").write_text(USE_TORCHAX)
    selection = "copies or [add. or [copy or [fill or [neg or [exp- or [mm-"
    return judged.judge("--import", "use_torchax", "--device", "jax", "-k", selection)
