"""The table's breadth, and that each axis reaches the kernels."""

from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from greenfit import devices
from greenproof.capture.call import HOST, Call
from greenproof.capture.copies import storage_key
from greenproof.capture.recorder import Recorder
from greenproof.diagnose.missing import Missing
from greenproof.limits import registry
from greenproof.limits.schema import base_name
from greenproof.sweeps.ops import vast
from greenproof.sweeps.ops.axes import Cases
from greenproof.sweeps.ops.table import ENTRIES, SWEPT
from greenproof.sweeps.ops.upstream import CORNERS

# They read a tensor's sizes, and reach no kernel.
METADATA = {"sym_is_contiguous", "sym_numel", "sym_size", "sym_storage_offset", "sym_stride"}


def sweep(name, dtype=None, seed=0, device=HOST):
    entry = ENTRIES[name]
    cases = Cases(entry, dtype or entry.types[0], seed, full=False, lacking=set())
    return cases.sweep(Recorder(device, devices.vendor_of(HOST)))


def cases_of(name, dtype):
    cases, built = Cases(ENTRIES[name], dtype, 0, full=False, lacking=set()), []
    cases.covering.run(lambda row: bool(case := cases.build(row)) and not built.append(case))
    return built


def core_ops():
    names = (
        n.removeprefix("aten::") for n in torch._C._dispatch_get_all_op_names() if "aten:" in n
    )
    ops = (
        getattr(getattr(torch.ops.aten, n), o or "default")
        for n, _, o in (n.partition(".") for n in names)
    )
    return [op for op in ops if torch.Tag.core in op.tags and base_name(op) not in METADATA]


def test_every_core_aten_op_has_an_entry_or_is_a_backward_op():
    swept = {op for entry in ENTRIES.values() for op in entry.forms.values()}
    assert [str(op) for op in core_ops() if op not in swept and "backward" not in str(op)] == []
    assert len(SWEPT) >= 350


def test_every_argument_of_the_table_is_taken_by_one_of_its_ops():
    given, taken = defaultdict(set), defaultdict(set)
    for entry in ENTRIES.values():
        given[id(entry.arguments)] |= entry.arguments.keys()
        taken[id(entry.arguments)] |= entry.choices.keys()
    # An entry may get a whole set of shared arguments, but no name is unknown to all ops.
    assert set().union(*given.values()) - set().union(*taken.values()) == set()


def test_each_axis_shows_in_the_calls():
    calls = [case.call for case in cases_of("mul.Tensor", "float16")]
    pairs = [call.args for call in calls if torch.is_tensor(call.args[1])]
    assert {str(call.op) for call in calls} == {
        "aten.mul.Tensor",
        "aten.mul_.Tensor",
        "aten.mul.out",
    }
    assert any(call.on_host and call.tensors[min(call.on_host)].storage_offset() for call in calls)
    assert any(a is not b and storage_key(a) == storage_key(b) for a, b in pairs)
    assert any(a.is_contiguous() and a.storage_offset() % 2 for a, _ in pairs)
    assert any(0 in t.stride() for call in calls for t in call.tensors)
    assert {0, 1, 4, 9} <= {t.ndim for call in calls for t in call.tensors}
    assert any(not call.tensors[0].numel() for call in calls)


def test_every_choice_of_gradients_is_tried():
    cases = [
        case for case in cases_of("native_layer_norm", "float32") if len(case.call.tensors) == 3
    ]
    assert {tuple(case.learners) for case in cases} == {(), (0,), (1, 2), (0, 1, 2)}


@pytest.mark.parametrize(
    ("name", "dtype", "backward"),
    [
        ("convolution", "bfloat16", "convolution_backward"),
        ("grid_sampler_2d", "float32", "grid_sampler_2d_backward"),
        ("_pdist_forward", "float32", "_pdist_backward"),
        ("embedding_bag.padding_idx", "float16", "_embedding_bag_backward"),
        ("_weight_norm", "float64", "_weight_norm_interface_backward"),
    ],
)
def test_a_backward_op_is_judged_with_its_forward_one(name, dtype, backward):
    found = sweep(name, dtype)
    assert (
        found.worst.judgement.status != "wrong",
        found.error,
        backward in found.coverage.judged,
    ) == (
        True,
        None,
        True,
    )


def test_a_result_on_another_device_index_is_wrong():
    """A mock of a second device: the CPU takes an index, and its tensors forget it."""
    found = sweep("neg", device=torch.device("cpu", 1)).worst.judgement
    assert (found.status, "left its result on cpu" in found.measurement.detail) == (
        "wrong",
        True,
    )


@pytest.mark.parametrize("name", vast.CALLS)
def test_a_vast_output_repeats_its_first_block(name, monkeypatch):
    assert vast.PERIOD * vast.BLOCKS * vast.COLUMNS > 2**28
    monkeypatch.setattr(vast, "COLUMNS", 11)
    assert all(vast.measure(name, t, HOST, 0).within for t in (torch.float32, torch.bfloat16))


@pytest.mark.slow
def test_every_choice_is_possible_and_every_call_has_a_limit():
    judged = set()
    for entry in ENTRIES.values():
        cases = Cases(entry, entry.types[0], 0, full=False, lacking=set())
        found = cases.sweep(Recorder(HOST, devices.vendor_of(HOST)))
        judged |= found.coverage.judged
        # Special scalars follow an entry's own choices, and may be invalid, as a step of 0 is.
        own = {f"argument {name}": len(choices) for name, choices in entry.choices.items()}
        impossible = [(a, n) for a, n in cases.covering.impossible if n < own.get(a, 0)]
        if "claimed" in entry.traits and isinstance(found.error, Missing):
            continue  # the CPU has no kernel for it
        unjudged = [
            each for each in found.coverage.not_judged if "as large as its result" not in each[1]
        ]
        assert (impossible, unjudged, found.error) == ([], [], None), replace(entry, arguments={})
    assert {base_name(op) for op in core_ops() if "backward" in str(op)} <= judged
    print(len(judged), "ops were judged")


@pytest.mark.skipif(
    not torch.__version__.startswith("2.13."), reason="another may have mended them"
)
def test_each_kind_of_upstream_fault_shows_without_the_suite(shell, root):
    lines = shell.python(root / "tools/torch_cpu_faults.py").out.splitlines()
    shown = [line.split()[0].replace("_", "-") for line in lines if line.endswith("is WRONG")]
    kinds = {corner.name for corner in CORNERS if corner.pins}
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():  # the faulty kernel is then not used
        kinds.remove("alpha-zero")
    if not torch.cpu._is_amx_tile_supported():
        kinds -= {"spilled-nan", "wide-filter", "rank-one"}  # which were seen only on such a CPU
    assert {kind for kind in kinds if any(name.startswith(kind) for name in shown)} == kinds


def test_an_op_that_is_never_judged_is_no_pass(monkeypatch):
    monkeypatch.setattr(registry.definition(torch.ops.aten._fft_r2c.default), "rule", None)
    found = sweep("_fft_r2c")
    assert (found.is_judged, found.count > 0) == (False, True)


@pytest.mark.parametrize("seed", range(10))
def test_every_type_has_a_backward_pass(seed):
    assert "silu_backward" in sweep("silu", "float64", seed).coverage.judged


def test_a_call_that_crashes_torch_is_not_even_tried_on_the_host(monkeypatch):
    tried, run = [], Call.run
    monkeypatch.setattr(Call, "run", lambda call: tried.append(call.named) or run(call))
    cases_of("conv2d", "float16")
    assert 16 in {each["stride"][0] for each in tried}
    assert [each for each in tried if each["stride"][0] == 16 and each["padding"][0]] == []
