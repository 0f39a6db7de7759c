"""What greenproof offers to programs. Entries may be added here, and never removed."""

import importlib
import json
import re
import sys
import zipfile

import pytest

from greenproof import cli
from greenproof.records import manifest, specification

OPTIONS = {
    "run": "--device --import --vendor --subject --profile --seed --timeout --soak --fail-fast "
    "--require-digests --waivers --out -k --suite --baseline --jobs --digests --resume --shard "
    "--keep-calls",
    "merge": "--baseline --out",
    "rejudge": "--all",
    "show": "--all --baseline",
    "ops": "--suite --json",
    "shadow": "--device --import --all --out -m --allow-unjudged --keep-calls",
    "doctor": "--import --json",
    "selftest": "--only --jobs --out",
    "digests": "--record --launcher",
    "bench": "--device --import --quick --asv --against --peer --commits --out --budget --compile "
    "--full",
    "advise": "--device --import --phi --y --rows --anchors --targets --l2 --json",
    "compare": "--all --json",
    "report": "--results --out --require --add --check",
    "pack": "--out",
    "verify": "--html",
    "manifest": "--write",
    "fleet plan": "--pools --targets --trusted",
    "fleet run": "--pools --targets --timings --run-id --out --shard",
    "fleet gate": "--pools --targets --trusted --timings --run-id --out --record --commit",
    "dashboard": "--history --results --asv --asv-flag --out",
}
CONTAINER_OPTIONS = {
    "build": "--dry-run --engine --base --wheelhouse --tag --build-flag",
    "run": "--dry-run --image --no-build --run-flag --out --waivers --baseline",
    "wheelhouse": "--dry-run --out",
    "matrix": "--check",
}
SESSIONS = """
    main image container wheelhouse matrix selftest digests-qemu bench dashboard report regression
    gate-rates tests tests-slow lint lint-containers conformance-cpu conformance-cuda
    conformance-rocm conformance-mps conformance-xpu conformance-npu conformance-mlu conformance-tpu
    conformance-xla conformance-lazy conformance-sim conformance-igl tests-models shadow-cost
    conformance-vulkan tests-suites tests-backends tests-browser dashboard-cost tests-compiled
    sensitivity kernel-cost
"""
IMPORTS = {
    "greenfit": "ArgumentError Backend CpuBackend CudaBackend DeviceBackend DeviceUnavailableError "
    "DivergenceError FitConfig GreenKernel GreenfitError History Model MpsBackend SolveError fit "
    "get_device select_backend solve",
    "greenfit.backends": "BaseBackend Choices",
    "greenfit.devices": "ORDERS Capabilities CpuFallbackWarning Quirk Vendor capabilities "
    "get_device open_device parse_device register vendor_of vendors",
    "greenproof.cli": "main",
    "greenproof.emulator": "PERSONALITIES Emulator Personality install interceptors",
    "greenproof.emulator.registration": "register",
    "greenproof.testing": "Inputs assert_correct assert_result awkward_inputs",
    "greenproof.oracles.baseline": "initial_parameters",
    "greenproof.oracles.step": "Batch",
    "greenproof.problems": "OUTPUTS SIZES Problem Size fit_problem",
    "greenproof.shadow": "NoLimit Shadow formula",
    "greenproof.subjects": "Branch Learner NotOffered Subject Tensors",
}
ASV_BENCHMARKS = """
    solve targets factorise epoch read kernel kernel_backward tf32 cpu_branch error transfers ops
    memory margin op_margin step
"""


def options_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text))


@pytest.mark.parametrize("command", OPTIONS)
def test_commands_and_options(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([*command.split(), "--help"])
    assert set(OPTIONS[command].split()) <= options_in(capsys.readouterr().out)


@pytest.mark.parametrize("command", CONTAINER_OPTIONS)
def test_container_commands(shell, command):
    done = shell.python("-m", "greenproof.containers", command, "--help")
    assert set(CONTAINER_OPTIONS[command].split()) <= options_in(done.out)


def test_nox_sessions(shell, root):
    listed = shell.python("-m", "nox", "-f", root / "noxfile.py", "--list").out
    assert set(SESSIONS.split()) <= set(re.findall(r"^[*-] ([\w-]+)", listed, re.MULTILINE))


@pytest.mark.parametrize("module", IMPORTS)
def test_imports(module):
    assert set(IMPORTS[module].split()) <= set(vars(importlib.import_module(module)))


@pytest.mark.parametrize(
    ("version", "suite"), [("1.1", "core"), ("1.2", "core"), ("1.2", "ops"), ("1.2", "models")]
)
def test_check_ids(version, suite):
    released, current = (
        manifest.load(v, suite).of_profile("full") for v in (version, specification.VERSION)
    )
    assert released.keys() - current.keys() == set()


def test_asv_benchmark_names(root, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # which the module extends
    folder = json.loads((root / "asv.conf.json").read_text())["benchmark_dir"]
    module = importlib.import_module(f"{folder.removeprefix('suite/').replace('/', '.')}.solvers")
    assert {f"track_{name}" for name in ASV_BENCHMARKS.split()} <= set(vars(module.Solvers))


@pytest.mark.parametrize("package", ["conformance", "benchmarks"])
def test_pytest_collects_the_packages(shell, package):
    command = ["-m", "pytest", "--pyargs", f"greenproof.{package}", "--collect-only", "-q"]
    done = shell.python(*command, GREENPROOF_DEVICE="cpu")
    assert (done.code, "tests collected" in done.out) == (0, True), done.out


@pytest.mark.parametrize(("driver", "code"), [("1.0", 1), ("1.1", 0)])
def test_a_stored_reproducer_runs(shell, root, stored, driver, code):
    zipfile.ZipFile(stored / "format-1/submission.zip").extractall(shell.folder)
    script = min(shell.folder.glob("reproducers/*.py"))
    done = shell.python(script, PYTHONPATH=shell.python_path(root / "examples"), ACME_DRIVER=driver)
    assert (done.code, "Traceback" in done.err) == (code, False), done.err


def test_report_and_verify_load_no_torch(shell, stored):
    script = """
        import sys
        from greenproof import cli
        commands = ["verify", "--html", "x.html"], ["report", "--add"]
        codes = [cli.main([*words, sys.argv[1]]) for words in commands]
        print(codes, sorted({"torch", "greenfit", "numpy", "pytest"} & set(sys.modules)))
    """
    done = shell.python(shell.write("both.py", script), stored / "format-1/submission.zip")
    assert done.out.endswith("[0, 0] []\n"), done.out + done.err
