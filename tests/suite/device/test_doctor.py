"""`greenproof doctor`, and vendors' descriptions."""

import json

import pytest


def test_doctor(shell):
    found = json.loads(shell("doctor", "--json", MKL_CBWR="AUTO", CUDA_VISIBLE_DEVICES="").out)
    assert found["devices"]["cpu"]["capabilities"]["matmul_mantissa_bits"] == 23
    assert (found["devices"]["cuda"]["usable"], list(found["orders"])) == (
        False,
        ["auto", "igl", "peft", "webui"],
    )
    assert found["environment"]["variables"]["MKL_CBWR"] == "AUTO"
    assert shell("doctor", "--import", "nmupy").code == 2


def ship(shell, group, target):
    shell.write("acme-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    shell.write("acme-1.dist-info/entry_points.txt", f"[{group}]\nacme = {target}\n")
    return {"PYTHONPATH": shell.python_path(shell.folder)}


def test_doctor_names_a_plug_in_that_breaks_torch(shell):
    shell.write("torch_acme.py", "raise OSError('no driver')")
    installed = ship(shell, "torch.backends", "torch_acme:load")
    done = shell("doctor", **installed)
    assert (done.code, "Installed plug-ins: torch_acme" in done.out) == (3, True)
    assert "cpu: usable" in done.out
    assert shell("run", **installed).code == 3


def test_an_entry_point_ships_a_description_and_a_backend(shell):
    shell.write(
        "acme_runtime.py",
        """
        from greenproof.emulator import Emulator, Personality, registration
        registration.register(Emulator(Personality("acme")))
        """,
    )
    shell.write(
        "acme_greenfit.py",
        """
        import greenfit
        class Acme(greenfit.devices.Vendor):
            name = device_type = "acme"
            label, package, backend_class = "Acme \\x1b[31m", "acme_runtime", greenfit.MpsBackend
            def memory(self, device):
                return 10**9, 2 * 10**9
        """,
    )
    installed = ship(shell, "greenfit.vendors", "acme_greenfit:Acme")
    out = shell("doctor", CUDA_VISIBLE_DEVICES="", **installed).out
    assert [part for part in ("auto=acme", "name=mps", "under 4 GB") if part not in out] == []
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("old", "new", "code", "message"),
    [
        ("register(Acme())", "register(Acme)", 3, "must be an instance"),
        ("label =", "lable =", 3, "must set label"),
        ('device_type = "acme"', 'device_type = "other"', 4, "has the device_type 'other'"),
    ],
)
def test_a_slip_in_a_description_is_named(shell, root, old, new, code, message):
    shell.write("mine.py", (root / "examples/acme_device.py").read_text().replace(old, new))
    done = shell("run", "--import", "mine", "--device", "acme", "-k", "round_trip[bool]")
    assert (done.code, message in done.err) == (code, True), done.err
