"""The planted faults and the healthy variants.

A source is the public report that a fault restates; bare numbers are pytorch/pytorch issues or
pull requests. Each is imitated on the emulator, and none was reproduced on hardware.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch

from greenfit import devices
from greenproof import emulator
from greenproof.emulator.device import Interceptor
from greenproof.numerics import tf32
from greenproof.records.selftests import HEALTHY
from greenproof.selftest import compiler_faults, healthy, op_faults, subject_faults
from greenproof.selftest import device_faults as kernels
from greenproof.selftest.device_faults import on_inputs, on_result

ExpectedOutcome = Literal["not-conformant", "warn", "unavailable", "conformant"]

PLAIN = "sim-plain"  # an emulated plug-in, of which no feature is known beforehand


@dataclass(frozen=True)
class Variant:
    name: str
    kind: str
    description: str
    source: str
    plant: Callable[[], object]
    device: str = "sim-cuda"
    op: str | None = None  # what the summary must name first
    expected: ExpectedOutcome = "not-conformant"
    selection: str | None = None  # spares checks that cannot meet the fault
    suite: str = "core"
    raises: bool = False  # if not, an error is an accident of the machine, and catches nothing

    def install(self) -> None:
        if self.device == PLAIN:
            emulator.install(PLAIN, emulator.Personality())
        self.plant()


def _in_op(
    name: str,
    kind: str,
    source: str,
    description: str,
    ops: str,
    kernel: Interceptor,
    *,
    device: str = "sim-cuda",
    advisory: bool = False,
) -> Variant:
    names = ops.split()
    plant = partial(emulator.interceptors.update, dict.fromkeys(names, kernel))
    variant = Variant(name, kind, description, source, plant, device, names[0].removesuffix("_"))
    return _advisory(variant) if advisory else variant


def _advisory(variant: Variant) -> Variant:
    checks = "nonfinite or subnormals or cholesky_refuses or claims or no_host_fallback"
    return replace(variant, expected="warn", op=None, selection=checks)


def _raising(variant: Variant) -> Variant:
    return replace(variant, raises=True)


def _in_subject(
    plant: Callable[[], None], description: str, kind: str = "Implementation", source: str = ""
) -> Variant:
    name = plant.__name__.replace("_", "-")
    return Variant(name, kind, description, source, plant, selection="not ops. and not copies.")


def _for_ops_suite(kind: str, source: str, ops: str, fault: Interceptor, *checks: str) -> Variant:
    """Named and described by its function. `checks` start the ids that can meet it."""
    name, description = f"ops-{fault.__name__.replace('_', '-')}", str(fault.__doc__).rstrip(".")
    variant = _in_op(name, kind, source, description, ops, fault)
    selection = " or ".join(f"[{each}" for each in checks or ops.split()[:1])
    return replace(variant, suite="ops", selection=f"({selection}) and not upstream")


def _in_the_compiler(planted: compiler_faults.LoweringFault) -> Variant:
    """On the CPU, since the emulator has no compiler."""
    fault, fusion = planted.fault, re.split(r"[\[-]", planted.check)[1]
    name, description = (
        f"compiled-{fault.__name__.replace('_', '-')}",
        str(fault.__doc__).rstrip("."),
    )
    variant = Variant(name, "Compiler", description, "", planted.plant, "cpu", f"compiled {fusion}")
    return replace(variant, suite="compiled", selection=planted.check)


def _misreport(function: str, answer: object) -> Callable[[], None]:
    def plant() -> None:
        emulator.install("sim-mps")
        setattr(vars(torch)["sim"], function, lambda: answer)

    return plant


def _healthy(name: str, description: str, make: Callable[[], dict[str, Interceptor]]) -> Variant:
    def plant() -> None:
        emulator.interceptors.update(make())

    return Variant(name, HEALTHY, description, "", plant, expected="conformant")


# fmt: off
_REPORTED = (
    _in_op("inplace-lost", "Layout", "118115", "addcdiv_ on a transposed tensor is lost",
           "addcdiv_", kernels.lost_when_strided, device="sim-mps"),
    _in_op("strides-misread", "Layout", "176335, 195861", "solve_triangular misreads strides",
           "linalg_solve_triangular", on_inputs(kernels.as_if_contiguous), device="sim-mps"),
    _in_op("info-0-for-nan", "False status", "64818, 184588", "cholesky_ex gives info 0 for NaN",
           "linalg_cholesky_ex", kernels.always_succeeds(lambda a: a.isnan().any()), advisory=True),
    _in_op("rare-bad-factor", "Intermittent", "ROCm/rocm-libraries 10909",
           "0.5% of factors are 1% off", "linalg_cholesky_ex", kernels.now_and_then()),
    _in_op("diagonal-upper", "Shape", "57032", "The upper factor of a batch is diagonal",
           "linalg_cholesky_ex", kernels.diagonal_upper_batch),
    _in_op("wide-batch", "Shape", "66072", "Batched cholesky_solve fails from 200 targets",
           "cholesky_solve", on_result(kernels.wide_batch_is_wrong)),
    _in_op("long-gram", "Size threshold", "193487, 195163",
           "A Gram over 32,767 rows is 20% off, but not the first time",
           "mm", kernels.long_gram_on_used_memory(), device="sim-mps"),
    Variant("upload-after-free", "Asynchronous copy", "A non-blocking upload reads freed memory",
            "189690", kernels.upload_reads_freed_memory, "sim-mps", "copy"),
    Variant("early-synchronize", "Asynchronous copy", "synchronize returns before a download lands",
            "140296", kernels.synchronize_returns_early, op="copy"),
    _in_subject(subject_faults.read_without_waiting, "An epoch's download is read too early",
                "Asynchronous copy", "140296"),
    _in_subject(subject_faults.tf32_left_on, "TF32 is left on after a fit",
                "Precision state", "facebookresearch/fairchem 2108"),
    _raising(_in_subject(subject_faults.reads_the_old_flag,
                         "allow_tf32 is read after the new flag is set",
                         "Precision state", "179445")),
    _in_op("always-tf32", "Hidden precision loss", "100145", "TF32 whatever the flag says",
           "mm addmm", kernels.short_operands(10)),
    _in_op("bfloat16-operands", "Hidden precision loss", "pytorch/xla 3553",
           "Products round their operands to bfloat16", "mm addmm", kernels.short_operands(7)),
    _in_op("narrow-float64", "Hidden precision loss", "the sources of torch_npu and torch_mlu",
           "float64 is computed as float32", "_to_copy add sub mul sum",
           kernels.float64_as_float32, device=PLAIN, advisory=True),
    _in_op("flushed-float16", "Subnormals", "182952", "Subnormal float16 operands are flushed",
           "mm addmm", on_inputs(kernels.flush_float16), advisory=True),
    _in_op("clamp-swallows-nan", "NaN swallowed", "120899, 183571", "clamp turns NaN into a number",
           "clamp", on_result(lambda y, *_: y.nan_to_num(0, math.inf, -math.inf)),
           device="sim-mps", advisory=True),
    _in_op("float16-nan", "Low precision", "77955", "Larger float16 products give NaN",
           "addmm", kernels.float16_nan),
    _in_op("fused-adamw", "Optimizer", "96755", "Fused AdamW corrects its bias one step late",
           "_fused_adamw_", kernels.stale_bias_correction),
    _in_subject(subject_faults.default_lstsq_driver, "lstsq runs with its default driver",
                "Repeatability", "92537, 187411"),
    _in_op("host-cholesky", "Hidden fallback", "intel/torch-xpu-ops 1936",
           "Cholesky runs on the host, with a warning",
           "linalg_cholesky_ex", kernels.warns_of_fallback, advisory=True),
    _advisory(Variant("bfloat16-claim", "Misdetection", "Emulated bfloat16 is called supported",
                      "148322", _misreport("is_bf16_supported", True), "sim-mps")),
    replace(_in_op("first-kernel-fails", "Misdetection", "actions/runner-images 9918; 31285",
                   "The device is reported, and no kernel runs", "fill_", kernels.cannot_run),
            expected="unavailable", op=None),
    _advisory(Variant("count-of-zero", "Misdetection", "A working device is counted as 0",
                      "90543, 95784", _misreport("device_count", 0), "sim-mps")),
)

_SAME_KINDS_ELSEWHERE = (
    _in_op("offset-ignored", "Layout", "", "sigmoid ignores the storage offset",
           "sigmoid", on_inputs(kernels.ignoring_the_offset)),
    _in_op("input-as-scratch", "Layout", "", "log_softmax overwrites part of a large input",
           "_log_softmax", kernels.uses_its_input_as_scratch),
    _in_op("info-always-0", "False status", "", "cholesky_ex never reports a failure",
           "linalg_cholesky_ex", kernels.always_succeeds(lambda a: True)),
    _in_op("dropped-tail", "Size threshold", "", "A long ragged sum drops its last term",
           "sum", on_result(kernels.drops_the_tail)),
    _in_op("16-bit-index", "Size threshold", "", "index_select wraps indices at 65,536",
           "index_select", kernels.wraps_indices),
    _in_op("long-list", "Size threshold", "", "cat loses its inputs past the 128th",
           "cat", kernels.forgets_the_second_launch),
    _in_op("cached-scalar", "History", "", "addcdiv_ reuses an earlier, nearly equal scalar",
           "addcdiv_ addcdiv", kernels.reuses_a_close_scalar(), device="sim-mps"),
    _in_op("linear-gradients", "Hidden precision loss", "", "A linear layer's gradients use TF32",
           "linear_backward", kernels.short_operands(10), device="sim-mps"),
    _in_op("short-exp", "Hidden precision loss", "", "exp loses four mantissa bits",
           "exp", on_result(lambda y, x: tf32.keep_mantissa_bits(y, 19))),
    _in_op("large-integers", "Value range", "", "clone passes int64 through float64",
           "clone", kernels.integers_through_float64),
    _in_op("naive-log1p", "Value range", "", "log1p is log(1 + x)",
           "log1p", on_result(lambda y, x: (1 + x).log())),
    _in_op("naive-cos", "Value range", "", "cos reduces large arguments in float32",
           "cos", on_result(lambda y, x: torch.where(x.abs() > 100, (x % math.tau).cos(), y))),
    _in_op("naive-softmax", "Value range", "", "softmax does not subtract the maximum", "_softmax",
           on_result(lambda y, x, dim, _: x.exp() / x.exp().sum(dim, keepdim=True))),
    _in_op("one-pass-variance", "Value range", "", "layer_norm takes E[x²] − E[x]²",
           "native_layer_norm", kernels.one_pass_layer_norm),
    _in_op("frozen-input", "Gradient mask", "183825",
           "Layer norm's parameter gradients are 0 when its input needs none",
           "native_layer_norm_backward", kernels.needs_the_input_gradient),
    _raising(_in_op("solver-crashes", "Broken, not absent", "", "Every Cholesky raises an error",
                    "linalg_cholesky_ex", kernels.solver_crashes, device=PLAIN)),
    _raising(_in_op("refuses-once", "Broken, not absent", "",
                    "The first Cholesky is not implemented",
                    "linalg_cholesky_ex", kernels.refuses_once(), device=PLAIN)),
    _in_op("float64-zeros", "Broken, not absent", "", "A float64 subtraction gives zeros",
           "sub", kernels.float64_zeros, device=PLAIN),
)

_OF_ANY_OP = (
    _for_ops_suite("Another type", "", "clone", op_faults.odd_large_integers),
    _for_ops_suite("Another type", "90273", "max", op_faults.integer_max),
    _for_ops_suite("Another type", "intel/torch-xpu-ops 1656", "bmm", op_faults.half_at_odd_offset),
    _for_ops_suite("Another type", "182282", "addmv", op_faults.double_in_single),
    _for_ops_suite("Another type", "ROCm/legacy-rocm-build 1432", "pow pow_", op_faults.int8_power),
    _for_ops_suite("Another type", "149951", "fmax", op_faults.mixed_bytes),
    _for_ops_suite("Gradient mask", "183825", "native_layer_norm_backward", op_faults.frozen_input,
                   "native_layer_norm"),
    _for_ops_suite("Gradient mask", "pytorch/xla 7588", "_embedding_bag_forward_only",
                   op_faults.bag_maximum, "embedding_bag"),
    _for_ops_suite("Operand's origin", "193057", "mul", op_faults.host_scalar_view, "mul.Tensor"),
    _for_ops_suite("Operand's origin", "82543", "rsub sub", op_faults.one_minus),
    _for_ops_suite("Layout", "98212", "gelu", op_faults.transposed_input),
    _for_ops_suite("Layout", "107671", "_int_mm", op_faults.transposed_factor),
    _for_ops_suite("Shape", "intel/intel-extension-for-pytorch 682", "scatter",
                   op_faults.empty_index, "scatter."),
    _for_ops_suite("Shape", "", "silu", op_faults.ragged_tail),
    _for_ops_suite("Shape", "102968", "convolution", op_faults.overlapping_patches, "conv2d"),
    _for_ops_suite("Size threshold", "111634", "mm", op_faults.vast_output, "mm]"),
    _for_ops_suite("Size threshold", "122233", "nonzero", op_faults.float_positions,
                   "nonzero-float32"),
    _for_ops_suite("Size threshold", "15647", "prod", op_faults.long_product, "prod-float32"),
)

_IMPLEMENTATION = (
    _in_subject(subject_faults.read_per_batch, "A host read in every step"),
    _in_subject(subject_faults.upload_per_batch, "torch.tensor(..., device=) in every step"),
    _in_subject(subject_faults.snapshot_on_the_host, "Snapshots are left on the CPU"),
    _in_subject(subject_faults.float64_on_mps, "The MPS branch accumulates in float64"),
    _in_subject(subject_faults.snapshot_aliases, "A snapshot aliases the live parameters"),
    _in_subject(subject_faults.tf32_in_the_gram, "TF32 reaches the Gram"),
    _in_subject(subject_faults.tf32_in_the_backward_pass, "TF32 reaches the kernel's gradients"),
    _in_subject(subject_faults.no_refinement, "The solvers do not refine"),
    _in_subject(
        subject_faults.unconverged_solve_reported_as_good,
        "A step accepts a refinement that has not converged",
    ),
    _in_subject(subject_faults.one_off_solve_does_not_iterate, "A one-off solve refines only once"),
    _in_subject(subject_faults.tf32_left_on_after_an_exception, "An exception leaves TF32 on"),
    _in_subject(subject_faults.thread_cap_left_after_an_exception, "An exception leaves the cap"),
    _in_subject(subject_faults.failed_solve_reported_as_good, "The failure flag is always clear"),
    _in_subject(subject_faults.final_solve_misses_rows, "The final readout misses eight rows"),
    _in_subject(subject_faults.extra_random_draw, "The CPU branch draws one number more"),
    _in_subject(subject_faults.one_ulp_on_the_cpu, "One readout weight is one ULP off on the CPU"),
)

_OF_REPLAY = tuple(
    replace(_in_subject(plant, description, "Graph replay"), selection="replay.")
    for plant, description in {
        subject_faults.stale_input: "A replay reads an earlier batch",
        subject_faults.frozen_scalar: "A replay keeps the learning rate of its capture",
        subject_faults.overwritten_output: "A replay overwrites the loss of the one before",
        kernels.replay_skips_a_kernel: "The runtime leaves the last kernel out of a graph",
    }.items()
)

_HEALTHY = (
    _healthy("running-sums", "Every sum is a plain running sum", healthy.running_sums),
    _healthy("tiled-sums", "Products are split in four and summed backwards", healthy.tiled_sums),
    _healthy("22-bit-products", "Operands are cut to 22 bits", healthy.products_of_22_bits),
    _healthy("few-ulp", "Functions such as exp are 1-2 ULP off", healthy.elementary_functions_off),
    replace(_healthy("no-float64", "The device has no float64", dict), device="sim-mps"),
    replace(_healthy("vendor-switch", "Products are reduced unless the vendor's switch is off",
                     lambda: healthy.reduced_unless_switched_off(devices.vendors()[PLAIN])),
            device=PLAIN),
)
# fmt: on

# The longest first, so that parallel jobs end together.
_OF_THE_COMPILER = tuple(map(_in_the_compiler, compiler_faults.FAULTS))
_ALL = (
    *_HEALTHY,
    *_OF_THE_COMPILER,
    *_REPORTED,
    *_SAME_KINDS_ELSEWHERE,
    *_OF_ANY_OP,
    *_IMPLEMENTATION,
    *_OF_REPLAY,
)
VARIANTS = {variant.name: variant for variant in _ALL}
