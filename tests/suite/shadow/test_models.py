"""Real models, and OpInfo's samples. Each emulated device needs a process of its own."""

import json
from pathlib import Path

import pytest
import torch
from torch.nn import functional

pytestmark = pytest.mark.models

HERE = Path(__file__).parent
PROGRAMS = ["lora", "generation", "unet", "vae", "cnn", "lstm"]
TYPES = ["float32", "float16", "bfloat16"]
HEALTHY = [
    "running-sums",
    "tiled-sums",
    "22-bit-products",
    "few-ulp",
    "no-float64",
    "vendor-switch",
]

SHADOW = """
import json, sys, torch
from greenproof import emulator
from greenproof.numerics.measure import same_bits
from greenproof.shadow import Shadow
from greenproof.support import files
from programs import PROGRAMS

def run(name, dtype, device):
    torch.manual_seed(0)
    return [*PROGRAMS[name](device, getattr(torch, dtype)), torch.get_rng_state()]

def shadowed(name, dtype, target, **options):
    shadow, device = Shadow(target, **options), "cpu" if target == "cpu" else "sim"
    plain = run(name, dtype, device)
    with shadow:
        results = run(name, dtype, device)
    record = files.plain(shadow.result) | {"same": all(map(same_bits, plain, results))}
    print("RECORD", json.dumps(record | {"case": f"{name} {dtype}"}))
"""


@pytest.fixture
def records(shell):
    def records(code):
        script = shell.write("shadow_them.py", SHADOW + code)
        done = shell.python(script, PYTHONPATH=shell.python_path(HERE))
        assert done.code == 0, done.err
        lines = (line for line in done.out.splitlines() if line.startswith("RECORD "))
        return [json.loads(line.removeprefix("RECORD ")) for line in lines]

    return records


def having(record, status):
    return [op["name"] for op in record["ops"] if op["status"] == status]


@pytest.mark.parametrize("device", ["cpu", "sim-cuda"])
@pytest.mark.parametrize("dtype", TYPES)
def test_nearly_every_call_of_each_model_is_judged_and_none_is_wrong(records, device, dtype):
    found = records(f"for name in PROGRAMS: shadowed(name, {dtype!r}, {device!r}, every_call=True)")
    assert len(found) == len(PROGRAMS)
    for record in found:
        judged, calls = (sum(op[count] for op in record["ops"]) for count in ("judged", "calls"))
        print(
            device, record["case"], judged, "of", calls, "imprecise:", having(record, "imprecise")
        )
        assert (record["same"], having(record, "wrong"), record["nonfinite"]) == (True, [], [])
        assert judged >= 0.99 * calls, record["case"]


@pytest.mark.parametrize("variant", HEALTHY)
def test_no_healthy_variant_is_called_wrong(records, variant):
    found = records(
        "from greenproof.selftest.catalogue import VARIANTS\n"
        f"variant = VARIANTS[{variant!r}]; variant.install()\n"
        "for name in PROGRAMS: shadowed(name, 'float32', variant.device)"
    )
    assert [having(record, "wrong") for record in found] == [[]] * len(PROGRAMS)


def test_each_quiet_fault_is_blamed_on_its_op_and_reproduced(records, shell):
    """With the program's own values, since a wrong eps shows only on a small variance."""
    shell.write(
        "planted.py",
        """
        import os
        from greenproof import emulator
        from quiet_faults import FAULTS
        emulator.interceptors.update([FAULTS[os.environ["FAULT"]][:2]])
        """,
    )
    found = records(
        "import os, quiet_faults\n"
        "for fault, (op, kernel, name, dtype, _) in quiet_faults.FAULTS.items():\n"
        "    os.environ['FAULT'] = fault\n"
        "    emulator.interceptors.clear(); emulator.interceptors[op] = kernel\n"
        "    print('RECORD', json.dumps(op.removesuffix('_')))\n"
        "    shadowed(name, dtype, 'sim-cuda', imports=['planted'], out=fault, keep_calls=True)"
    )
    assert len(found) == 24
    for name, record in zip(found[::2], found[1::2], strict=True):
        [wrong] = [op for op in record["ops"] if op["status"] == "wrong"]
        print(name, wrong.get("reproducer"))
        assert (wrong["name"], "reproducer" in wrong) == (name, True)


def confirmed_faults(dtype):
    """Those of torch's that show here and now, with no help from the suite."""
    x = torch.tensor([0.0, -12.0], dtype=getattr(torch, dtype), requires_grad=True)
    [slope] = torch.autograd.grad(functional.hardsigmoid(x)[0], x)
    [by_margin] = torch.autograd.grad(functional.soft_margin_loss(x, torch.ones_like(x)), x)
    shows = {
        "hardsigmoid_backward": dtype == "float64" and abs(slope[0].item() - 1 / 6) > 1e-9,
        "soft_margin_loss_backward": by_margin.isnan().any(),
    }
    return [name for name in shows if shows[name]]


@pytest.mark.parametrize("dtype", [*TYPES, "float64"])
def test_on_opinfos_samples_only_confirmed_faults_are_called_wrong(shell, dtype):
    done = shell.python(HERE / "opinfo.py", dtype)
    lines = done.out.splitlines()
    print(dtype, lines[-1])
    wrong = [line.split()[2].split(".")[1] for line in lines if line.startswith("wrong")]
    assert wrong == confirmed_faults(dtype)
    assert int(lines[-1].split()[0]) >= 280
