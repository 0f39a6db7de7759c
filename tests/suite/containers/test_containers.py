"""The matrix and what follows from it. The engine is a stand-in script, which builds nothing."""

import json
import os
import re
import shlex
from types import SimpleNamespace

import pytest

from greenproof.containers import derived, entry, flags, install, matrix, toolchain
from greenproof.identity import digests
from greenproof.support import files
from greenproof.support.errors import CommandError

MATRIX = matrix.load()


def test_everything_derived_is_in_step(root):
    assert derived.outdated(MATRIX) == {}
    requirements = json.loads((root / "asv.conf.json").read_text())["matrix"]["req"]
    assert requirements["torch"] == [MATRIX.torch]
    changed = matrix.read(matrix.PATH)
    changed.images["cuda126"].flavour = "cu128"
    assert set(derived.outdated(changed)) == {derived.BAKE, derived.MANUAL, matrix.PACKAGED}


def test_each_target_has_its_session(shell, root):
    listed = shell.python("-m", "nox", "-f", root / "noxfile.py", "--list").out
    assert [name for name in MATRIX.targets if f" conformance-{name} " not in listed] == []


def test_the_matrix_reads_as_people_save_it(tmp_path):
    text = matrix.PATH.read_text().replace("[targets.cuda]", "[targets.CUDA]")
    (path := tmp_path / "m.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert matrix.read(path) == MATRIX
    for old, new, hint in (("flavour", "flavor", "'flavour'"), ('["rocm"]', '["rocn"]', "rocm?")):
        path.write_text(text.replace(old, new))
        with pytest.raises(CommandError) as refusal:
            matrix.read(path)
        assert hint in str(refusal.value)


@pytest.fixture
def containers(shell):
    def containers(words, on_run="exit 0", **variables):
        script = f'case "$1" in --version) echo Docker;; run) {on_run};; esac'
        shell.stand_in("nvidia-smi", 'case "$1" in *driver*) echo 560.1;; *) echo 8.0;; esac')
        defaults = {"PATH": shell.stand_in("docker", script), "CUDA_VISIBLE_DEVICES": "0"}
        defaults |= dict.fromkeys(("CONTAINER_ENGINE", "BASE_IMAGE", *install.OVERRIDES), "")
        command = ["-m", "greenproof.containers", *shlex.split(words)]
        done = shell.python(*command, **defaults | variables)
        assert "Traceback" not in done.err, done.err
        return done

    return containers


def test_a_dry_run_prints_the_commands_and_leaves_nothing(containers):
    done = containers("run cuda --dry-run --seed 3 --out 'a, b'")
    build, run = map(shlex.split, done.out.splitlines())
    assert "--build-arg=FLAVOUR=cu126" in build  # the stand-in's driver is too old for CUDA 13
    needed = {"--gpus=all", "--read-only", "--network=none", "--env=CUDA_VISIBLE_DEVICES"}
    assert needed | {f"--user={os.getuid()}:{os.getgid()}"} <= set(run)
    assert run[-6:] == ["greenproof:cuda126", "run", "--device", "cuda", "--seed", "3"]
    assert not done.folder.with_name("a, b").exists()


def test_a_tpu_may_lock_memory():
    assert "--ulimit=memlock=-1:-1" in flags.for_this_host(MATRIX.targets["tpu"], "docker", False)


@pytest.mark.parametrize("library", ["MIOPEN_DEBUG_CONVOLUTION_ATTRIB", "ROCBLAS_INTERNAL"])
def test_rocms_float16_switches_reach_the_container(monkeypatch, library):
    monkeypatch.setenv(name := f"{library}_FP16_ALT_IMPL", "0")
    assert f"--env={name}" in flags.variables(MATRIX.targets["rocm"])


@pytest.mark.parametrize("code", [0, 1, 3, 4])
def test_the_exit_code_passes_through(containers, code):
    assert containers("run cpu", f"exit {code}").code == code


@pytest.mark.parametrize(
    ("words", "options", "code", "message"),
    [
        ("run cpu --engine absent", {}, 2, "Install Docker or Podman"),
        ("run cuda", {"on_run": "echo could not select device driver >&2; exit 125"}, 3, "Toolkit"),
        ("run cuda", {"CUDA_VISIBLE_DEVICES": ""}, 3, "hides every GPU"),
        ("run npu", {}, 3, "Install its driver"),
        ("run cpu", {"on_run": "exit 137"}, 4, "want of memory"),
        ("run cpu --out bin/docker/results", {}, 2, "cannot write"),
        ("build mlu", {}, 2, "no public base image"),
        ("build mps", {}, 2, "natively only"),
        ("build cdua", {}, 2, "did you mean cuda?"),
        ("build cpu --wheelhouse bin", {}, 2, "holds no wheels"),
        ("build cpu", {"TORCH_INDEX_URL": "https://me:secret@example.com"}, 2, "netrc"),
    ],
)
def test_refusals(containers, words, options, code, message):
    done = containers(words, **options)
    assert (done.code, message in done.err, "me:secret" in done.err) == (code, True, False), (
        done.err
    )


def test_device_nodes_are_found_on_the_host(shell, monkeypatch):
    monkeypatch.setattr(flags, "_ROOT", shell.folder)
    for name in ("cambricon_dev0", "cambricon_dev3", "cambricon_ctl"):
        shell.write(f"dev/{name}", "")
    found = flags.for_this_host(MATRIX.targets["mlu"], "docker", rootless=False)
    assert found[:2] == ["--device=/dev/cambricon_dev0", "--device=/dev/cambricon_dev3"]


def test_an_image_judges_its_own_device_and_never_auto():
    words = entry.with_defaults([], MATRIX.images["rocm"], MATRIX.targets["rocm"])
    assert words == ["run", "--out", "/results", "--profile", "full", "--device", "rocm"]


@pytest.mark.parametrize(("built", "required"), [("2.13.0+cu130", True), ("2.13.0+cu128", False)])
def test_the_cuda_image_requires_the_digests_of_its_pinned_build(
    shell, monkeypatch, built, required
):
    version = shell.write("torch/version.py", f"__version__ = {built!r}")
    monkeypatch.setattr(entry, "find_spec", lambda _: SimpleNamespace(origin=version))
    monkeypatch.setattr(entry.platform, "machine", lambda: "x86_64")
    words = entry.with_defaults([], MATRIX.images["cuda130"], MATRIX.targets["cuda"])
    assert ("--require-digests" in words) is required


def test_each_image_that_requires_digests_has_them():
    committed = {e.key["torch"] for e in files.read_record(digests.Store, digests.STORE, 1).entries}
    images = [image for image in MATRIX.images.values() if image.require_digests]
    needed = {f"{MATRIX.own_target(image).torch}+{image.flavour}" for image in images}
    assert {"2.13.0+cpu", "2.13.0+cu130"} <= needed <= committed


def test_the_cuda_images_get_a_compiler_or_are_not_built(containers, shell, monkeypatch):
    for image in ("cuda130", "cuda126"):
        assert "--build-arg=COMPILER=1" in containers(f"build {image} --dry-run").out
    shell.stand_in("apt-get", f'echo "$@" >> {shell.folder}/calls')
    for name, value in {"PATH": str(shell.folder / "bin"), "CC": "", "COMPILER": ""}.items():
        monkeypatch.setenv(name, value)
    # In an image it removes apt's lists, and this machine must keep its own.
    monkeypatch.setattr(toolchain.shutil, "rmtree", lambda *args, **kwargs: None)
    toolchain.main()
    assert not (shell.folder / "calls").exists()
    monkeypatch.setenv("COMPILER", "1")
    with pytest.raises(SystemExit, match="give a --base that has them"):
        toolchain.main()
    assert re.search(r"^install .* gcc", (shell.folder / "calls").read_text(), re.MULTILINE)


def test_a_bases_own_torch_is_never_replaced(monkeypatch):
    for name in install.OVERRIDES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TORCH", "2.13.0")
    assert "torch" not in str(install.pip_commands(base_has_torch=True, offline=False))
    assert "torch==2.13.0" in str(install.pip_commands(base_has_torch=False, offline=False))
    monkeypatch.setenv("TORCH_COMMAND", "pip install torch")
    with pytest.raises(ValueError, match="never replaced"):
        install.pip_commands(base_has_torch=True, offline=False)
