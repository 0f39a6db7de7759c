"""The nox sessions' choice of torch, against a stand-in nvidia-smi."""

import shutil

import pytest

from greenfit.devices.registry import BUILT_IN
from greenproof.containers import matrix, torch_builds
from greenproof.device.vulkan import Vulkan
from greenproof.support.errors import CommandError

WHEELS = "https://download.pytorch.org/whl"


@pytest.fixture
def gpu(shell, monkeypatch):
    for name in ("TORCH_COMMAND", "TORCH_INDEX_URL", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)

    def install(driver, *capabilities):
        answer = "; ".join(f"echo {each}" for each in capabilities)
        script = f'case "$1" in *driver_version) echo {driver};; *compute_cap) {answer};; esac'
        monkeypatch.setenv("PATH", shell.stand_in("nvidia-smi", script))

    return install


@pytest.mark.parametrize(
    ("driver", "capabilities", "flavour"),
    [
        ("580.65.06", ["9.0"], "cu130"),
        ("590.1", ["12.0"], "cu130"),
        ("580.65.06", ["7.5"], "cu130"),
        ("580.65.06", ["7.0"], "cu126"),
        ("580.65.06", ["9.0", "6.1"], "cu126"),
        ("535.104.05", ["8.0"], "cu126"),
    ],
)
def test_cuda_build_follows_driver_and_card(gpu, driver, capabilities, flavour):
    gpu(driver, *capabilities)
    expected = ["install", f"torch==2.13.0+{flavour}", "--index-url", f"{WHEELS}/{flavour}"]
    assert torch_builds.pip_commands("cuda") == [expected]


@pytest.mark.parametrize(
    ("driver", "capability"),
    [("470.82", "8.0"), ("570.1", "12.0"), ("580.1", "3.7"), ("580.1", "N/A")],
)
def test_no_build_suits(gpu, driver, capability):
    gpu(driver, capability)
    with pytest.raises(CommandError, match="TORCH_INDEX_URL"):
        torch_builds.pip_commands("cuda")


@pytest.mark.parametrize(
    ("variable", "value", "command"),
    [
        ("TORCH_INDEX_URL", "file:///w", ["install", "torch==2.13.0", "--index-url", "file:///w"]),
        ("TORCH_COMMAND", "pip install 'a b.whl'", ["install", "a b.whl"]),
        ("TORCH_COMMAND", "python -m pip install --pre torch", ["install", "--pre", "torch"]),
    ],
)
def test_overrides(gpu, monkeypatch, variable, value, command):
    gpu("470.82", "3.7")
    monkeypatch.setenv(variable, value)
    assert torch_builds.pip_commands("cuda") == [command]


def test_a_driver_without_a_gpu(shell, monkeypatch):
    monkeypatch.setenv("PATH", shell.stand_in("nvidia-smi", "echo No devices were found; exit 6"))
    with pytest.raises(CommandError, match="No devices were found"):
        torch_builds.pip_commands("cuda")


@pytest.mark.parametrize(
    ("target", "last_word"),
    [
        ("rocm", f"{WHEELS}/rocm7.2"),
        ("xpu", f"{WHEELS}/xpu"),
        ("npu", "torch-npu==2.12.0"),
        ("tpu", "torch_xla[tpu]==2.9.0"),
    ],
)
def test_other_targets(gpu, shell, monkeypatch, target, last_word):
    monkeypatch.setattr(torch_builds, "_ROOT", shell.folder)
    render, vfio = "sys/class/drm/renderD128/device/vendor", "sys/bus/pci/drivers/vfio-pci/0/vendor"
    for path in (render, vfio, "dev/vfio/vfio"):  # a virtual machine's own devices
        shell.write(path, "0x1af4")
    with pytest.raises(CommandError, match="Install its driver"):
        torch_builds.pip_commands(target)
    present = {"dev/kfd": "", "dev/davinci_manager": "", render: "0x8086", vfio: "0x1ae0"}
    for path, content in present.items():
        shell.write(path, content)
    assert torch_builds.pip_commands(target)[-1][-1] == last_word


def test_oldest_torch_agrees_with_detection():
    oldest = {name: t.oldest_torch for name, t in matrix.load().targets.items() if not t.emulates}
    described = {**BUILT_IN, "vulkan": Vulkan()}
    assert oldest == {name: vendor.oldest_torch for name, vendor in described.items()}


def test_a_container_is_given_each_variable_that_changes_its_numerics():
    for name, target in matrix.load().targets.items():
        if target.variables:
            given = {*target.variables, *target.environment}
            assert set(BUILT_IN[name].numerics_variables) <= given, name


@pytest.fixture
def nox(shell, root):
    def run(*words, **variables):
        options = ["-f", root / "noxfile.py", "--envdir", shell.folder / "envs"]
        return shell.python("-m", "nox", *options, "-s", "conformance-cuda", *words, **variables)

    return run


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="this machine may have a GPU")
def test_without_a_gpu_the_session_stops_before_pip(nox):
    done = nox()
    assert (done.code, "no NVIDIA GPU" in done.err, "pip install" in done.err) == (1, True, False)


def test_with_a_gpu_the_session_asks_pip_for_the_cuda_build(gpu, nox, shell):
    gpu("580.65.06", "9.0")
    done = nox(PIP_NO_INDEX="1")  # so that pip fails at once, and downloads nothing
    assert f"pip install torch==2.13.0+cu130 --index-url {WHEELS}/cu130" in done.err


@pytest.mark.parametrize("option", ["-- --installed-torch", "--no-venv --"])
def test_an_installed_torch_is_never_replaced(nox, shell, option):
    done = nox(*option.split(), "--out", shell.folder, CUDA_VISIBLE_DEVICES="")
    assert ("exit code 3" in done.err, "pip install" in done.err) == (True, False)
