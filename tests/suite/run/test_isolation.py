"""A run judges what was asked: that device, the installed code, and torch's default settings."""

import json
from pathlib import Path

import pytest

ONE_CHECK = ["-k", "round_trip[bool]"]


def test_a_description_cannot_put_the_cpu_in_its_devices_place(acme):
    done = acme("Acme.device = lambda self, index: torch.device('cpu')", *ONE_CHECK)
    assert (done.code, "gives cpu" in done.err, done.folder.exists()) == (3, True, False)


def test_a_later_worker_cannot_go_on_with_another_device(acme):
    code = """
        Acme.label = "Another" if Path("ran").exists() else "Acme"
        Path("ran").touch()
        interceptors["cos"] = lambda *args, **kwargs: os.abort()
    """
    done = acme(code, "-k", "accuracy[cos-values] or accuracy[sin-values]")
    assert (len(done.statuses), "found Another" in done.run["stopped"]) == (1, True)


def test_a_forced_cpu_is_announced_and_recorded(shell):
    done = shell("run", *ONE_CHECK, GREENFIT_FORCE_CPU="1")
    assert ("GREENFIT_FORCE_CPU" in done.err, "GREENFIT_FORCE_CPU" in done.out) == (True, True)
    assert done.run["environment"]["variables"]["GREENFIT_FORCE_CPU"] == "1"


@pytest.mark.parametrize("safe_path", ["", "1"])
def test_the_current_folder_serves_import_alone(shell, copy_source, safe_path):
    copy_source("suite/greenproof", shell.folder / "greenproof")
    for name in ("greenproof/__init__", "greenfit", "random", "json", "pytest"):
        shell.write(f"{name}.py", f"raise SystemExit('the {name} of this folder ran')")
    shell.write("mine.py", "import beside")
    shell.write("beside.py", "open('imported', 'w')")
    words = ["run", "--device", "cpu", "--import", "mine", "-k", "fresh_process"]
    done = shell.installed(*words, PYTHONSAFEPATH=safe_path)
    assert (done.code, (shell.folder / "imported").exists()) == (4, True), done.err
    assert list(done.statuses.values()) == ["pass"]


def test_python_m_ignores_the_folders_random_py(shell):
    shell.write("random.py", "raise SystemExit('mine')")
    assert "cpu: usable" in shell("doctor").out


@pytest.mark.parametrize(
    "setting",
    [
        "torch.set_default_dtype(torch.float64)",
        "torch.set_default_device('acme')",
        "torch.set_grad_enabled(False); torch.set_autocast_enabled('cpu', True)",
    ],
    ids=["dtype", "device", "gradients"],
)
def test_a_plug_ins_settings_fail_no_check(acme, setting):
    done = acme(
        setting,
        "-k",
        "[mm-values] or gradients[single-gaussian] or [device-easy] or probes or update[native]",
    )
    assert (set(done.statuses.values()), "objections" in done.run) == ({"pass"}, False), done.out


def test_a_plug_ins_facts_are_stored_as_strict_and_anonymous_json(acme):
    facts = "{'heat': float('nan'), 'sdk': Path.home() / 'sdk', (1, 2): [float('inf')]}"
    done = acme(f"Acme.facts = lambda self, device: {facts}", *ONE_CHECK)
    assert done.run["device"]["facts"] == {"heat": "nan", "sdk": "sdk", "(1, 2)": ["inf"]}
    assert str(Path.home() / "sdk") not in json.dumps(done.run)


def test_a_plug_in_that_prompts_is_refused_at_once(acme):
    done = acme("input('Accept the licence? ')")
    assert (done.code, "asks for input" in done.err) == (3, True)
