"""Work that is not judged never passes unless it is accepted by name, and ordinary work does."""

import _thread
import copy
import ctypes
import io
import multiprocessing
import os
import subprocess
import sys
import threading
from functools import partial
from multiprocessing import util
from multiprocessing.managers import BaseManager, SyncManager
from types import FunctionType, SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed import rpc
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.data import DataLoader

from greenproof.capture.dispatch import without_modes
from greenproof.records import shadows
from greenproof.shadow import formula
from greenproof.shadow.unseen import children
from greenproof.shadow.unseen.children import programs_in

X = torch.linspace(-1, 1, 16).view(4, 4)


def in_a_process(method, target):
    process = multiprocessing.get_context(method).Process(target=target)
    process.start()
    process.join()


def in_a_fork():
    if not (child := os.fork()):
        X.tanh()
        os._exit(0)
    os.waitpid(child, 0)


def by_a_copy_of_multiprocessing():
    """As the packages multiprocess and loky start their workers."""
    spawn = FunctionType(util.spawnv_passfds.__code__, vars(util) | {"__name__": "copy"})
    os.waitpid(spawn(os.fsencode(sys.executable), [sys.executable, "-Sc", ""], []), 0)


def in_a_callback():
    """As gloo's thread runs it."""
    future = torch.futures.Future()
    future.then(lambda done: done.value() * 2)
    with without_modes():
        future.set_result(X)


def served():
    manager = BaseManager(ctx=multiprocessing.get_context("spawn"))
    manager._registry = {"model": (os.getpid, None, None, None)}  # as a subclass registers it
    with manager:
        pass


def in_a_managed_pool():
    with multiprocessing.get_context("spawn").Manager() as manager:
        manager.Pool(1).terminate()


def initialising_a_manager(*call):
    manager = SyncManager(ctx=multiprocessing.get_context("spawn"))
    manager.start(*call)
    manager.shutdown()


def wrapping_its_error():
    try:
        X @ X[0, :2]
    except RuntimeError as error:
        raise ValueError from error


def filled_unseen():
    """As a C++ extension fills what it has allocated."""
    y = torch.empty(4)
    y.numpy()[:] = 0
    return y


def fused_by_torchscript():
    kernel = torch.jit.CompilationUnit("def f(x):\n    return (x * 2 + 1).tanh() * x\n").f
    torch._C._jit_override_can_fuse_on_cpu(True)
    torch._C._jit_set_te_must_use_llvm_cpu(False)
    try:
        return [kernel(X) for _ in range(3)]
    finally:
        torch._C._jit_override_can_fuse_on_cpu(False)


def compiled_and_discarded():
    torch.compile(lambda x: x.cos() * 3, backend="eager")(X)
    torch.compiler.reset()


def in_its_own_buffer():
    buffer = torch.zeros(4, 4)
    op = torch.library.custom_op("gaps::doubled", mutates_args=(), schema="(Tensor x) -> Tensor")(
        lambda x: torch.mul(x, 2, out=buffer)
    )
    formula("gaps::doubled")(lambda x: 2 * x)
    return op(X) - op(X + 1)


def in_a_thread(target):
    with mock.patch.object(threading, "excepthook"):
        (thread := threading.Thread(target=target)).start()
        thread.join()


def scripted_catch_all():
    source = "def f(x):\n    return torch.ops._test.leaky_relu(x, 0.1)\n"
    source += "def g(x):\n    return torch.jit.wait(torch.jit.fork(f, x))\n"
    return torch.jit.CompilationUnit(source).g(X)


UNJUDGED = {
    "a catch-all kernel in TorchScript": ("pointers", scripted_catch_all),
    "a catch-all kernel in C++": ("pointers", lambda: torch.ops._test.leaky_relu(X, 0.1)),
    "a thread that an op ended": ("threads", lambda: in_a_thread(lambda: X @ X[0, :2])),
    "an op's wrapped error": ("threads", lambda: in_a_thread(wrapping_its_error)),
    "a fork that died": ("child-processes", lambda: in_a_process("fork", partial(os._exit, 9))),
    "an output buffer that is reused": ("gaps::doubled", in_its_own_buffer),
    "make_fx": ("compiled", lambda: make_fx(lambda x: x.tanh())(X)),
    "complex operands": ("var", lambda: X.cfloat().var()),
    "no formula": ("linalg_matrix_exp", lambda: torch.linalg.matrix_exp(X)),
    "torch.compile": ("compiled", lambda: torch.compile(lambda x: x * 2, backend="eager")(X)),
    "a discarded region": ("compiled", compiled_and_discarded),
    "TorchScript's fuser": ("compiled", fused_by_torchscript),
    "spawn": ("child-processes", lambda: in_a_process("spawn", os.getpid)),
    "a forked process": ("child-processes", lambda: in_a_process("fork", X.tanh)),
    "a fork's pointer": ("child-processes", lambda: in_a_process("fork", lambda: X.data_ptr())),
    "a manager of one's own": ("child-processes", served),
    "a manager's pool": ("child-processes", in_a_managed_pool),
    "a manager's initializer": (
        "child-processes",
        lambda: initialising_a_manager(partial(torch.ones, 1)),
    ),
    "a copy of multiprocessing": ("child-processes", by_a_copy_of_multiprocessing),
    "os.fork": ("child-processes", in_a_fork),
    "subprocess": ("child-processes", lambda: subprocess.run([sys.executable, "-Sc", ""])),
    "a shell": ("child-processes", lambda: os.system(f"true && {sys.executable} -Sc ''")),
    "a new buffer": (
        "pointers",
        lambda: ctypes.memset((y := torch.empty(4)).data_ptr(), 0, y.nbytes),
    ),
    "zeros": ("pointers", lambda: ctypes.memset((y := torch.zeros(4)).data_ptr(), 0, y.nbytes)),
    "a storage": ("pointers", lambda: X.untyped_storage().data_ptr()),
    "a table of addresses": ("pointers", lambda: {k: t.data_ptr() for k, t in [("x", X)]}),
    "a typed storage": ("pointers", lambda: X._typed_storage().data_ptr()),
    "a capsule": ("pointers", lambda: torch.utils.dlpack.to_dlpack(X)),
    "a bare thread": ("threads", lambda: _thread.start_new_thread(int, ())),
    "a future's callback": ("threads", in_a_callback),
    "RPC": ("threads", lambda: rpc.backend_registry.init_backend(mock.Mock())),
    "DLPack": ("pointers", lambda: X.__dlpack__()),
    "an extension": ("pointers", lambda: filled_unseen().clone().add_(1)),
}


@pytest.mark.parametrize("case", UNJUDGED)
def test_unjudged_work_fails_until_it_is_accepted(gaps_of, case):
    name, work = UNJUDGED[case]
    names, seen = gaps_of(work, allow_unjudged=["another"])
    assert (names, shadows.exit_code(seen.result)) == ({name}, 4)
    with pytest.raises(AssertionError, match=f"--allow-unjudged {name}"):
        seen.check()
    seen.result.allow_unjudged = [name]
    seen.check()
    assert f"Accepted without being judged: {name}" in str(seen)


def train_from_a_loader():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
    model[3].weight = model[0].weight
    assert model[3].weight.data_ptr() == model[0].weight.data_ptr()
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in DataLoader(X, batch_size=2, shuffle=True, num_workers=1):
        model(batch).square().mean().backward()
        optimizer.step()
    torch.save(copy.deepcopy(model).state_dict(), stream := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(stream.getvalue())))


def padded_and_packed():
    packed = nn.utils.rnn.pack_padded_sequence(X[..., None], torch.tensor([4, 3, 2, 1]))
    padded, lengths = nn.utils.rnn.pad_packed_sequence(packed)
    return padded.sum(0) / lengths[:, None]


def weighted_sum(x):
    return (x * torch.tensor([1.0, 2, 3, 4])).sum()


def fused_momentum():
    (weight := nn.Parameter(X.clone())).grad = X.cos()
    torch.optim.SGD([weight], 0.1, momentum=0.9, fused=True).step()


ORDINARY = {
    "fused momentum": fused_momentum,
    "an iterator of arguments": lambda: subprocess.run(map(str, ["echo", 1])),
    "a thread's own error": lambda: in_a_thread(lambda: 1 / 0),
    "training": train_from_a_loader,
    "many repeats": lambda: [X.tanh() for _ in range(300)],
    "utilities": lambda: (subprocess.run(["uname"]), os.system("echo a | cat >/dev/null 2>&1")),
    "a fork without torch": lambda: in_a_process("fork", os.getpid),
    "shared objects": lambda: multiprocessing.get_context("spawn").Manager().shutdown(),
    "a manager's standard initializer": lambda: initialising_a_manager(os.getpid),
    "a manager's function": lambda: in_a_process("fork", BaseManager),
    "an ignored operand": lambda: torch.baddbmm(torch.empty(1, 4, 4), X[None], X[None], beta=0),
    "a late initialisation": lambda: torch.empty(4).double().normal_() + torch.empty(4).fill_(1),
    "a buffer": lambda: torch.empty(4, 4).index_copy_(0, torch.arange(4), X).sum(),
    "a template": lambda: torch.ones_like(torch.empty(4)) + torch.empty(4).new_zeros(4),
    "dropout under vmap": lambda: torch.vmap(nn.Dropout(), randomness="different")(X),
    "TorchScript's constants": lambda: torch.func.grad(torch.jit.trace(weighted_sum, X))(X),
    "a method of a C++ class": lambda: torch.classes.profiling._ScriptProfile()._dump_stats(),
    "packed sequences": padded_and_packed,
    "TorchScript": lambda: torch.jit.trace(nn.Linear(4, 4), X)(X),
}


@pytest.mark.parametrize("case", ORDINARY)
def test_ordinary_work_leaves_no_gap(gaps_of, case):
    names, seen = gaps_of(ORDINARY[case])
    assert names == set()
    seen.check()


def test_a_region_compiled_earlier_counts_only_if_it_runs(gaps_of):
    compiled = torch.compile(lambda x: x.sin() + 2, backend="eager")
    compiled(X)
    assert gaps_of(train_from_a_loader)[0] == set()
    assert gaps_of(lambda: compiled(X))[0] == {"compiled"}


def test_a_region_that_was_compiled_again_between_two_shadows_is_a_gap(gaps_of):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x.sin() + 3, backend="aot_eager")
    assert [gaps_of(lambda: compiled(X[0]))[0] for _ in range(2)] == [set(), set()]
    compiled(X)
    assert gaps_of(lambda: compiled(X))[0] == {"compiled"}
    torch.compiler.reset()


def test_inductor_code_from_before_is_a_gap(gaps_of, monkeypatch):
    """A stand-in for its module, since compiling takes long."""
    graph = type("CompiledFxGraph", (), {"__call__": lambda self, inputs: inputs})
    module = SimpleNamespace(CompiledFxGraph=graph)
    monkeypatch.setitem(sys.modules, "torch._inductor.output_code", module)
    assert [gaps_of(work)[0] for work in (list, lambda: graph()([X]))] == [set(), {"compiled"}]


def test_a_call_that_shows_nothing_is_no_gap_once_its_like_is_judged(gaps_of):
    def cancelling(*values):
        for value in values:
            torch.addcmul(X * value, X, torch.ones(4, 4), value=-1 - 1e-9)

    assert gaps_of(lambda: cancelling(1, 1))[0] == {"addcmul"}
    assert gaps_of(lambda: cancelling(1, 5, 1), every_call=True)[0] == set()
    blank = partial(torch.addcmul, X * 0, X * 0, torch.ones(4, 4), value=-1 - 1e-9)
    assert gaps_of(lambda: (cancelling(1), blank()), every_call=True)[0] == {"addcmul"}


@pytest.mark.parametrize(
    ("line", "programs"),
    [
        ("git log 2>&1 | head", ["git", "head"]),
        ("cd a; python b.py &", ["cd", "python"]),
        ("echo $(python b.py) `./c`", ["echo", "python", "./c"]),
        ("DATA=data/test python b.py", ["python"]),
        ("", []),
    ],
)
def test_the_programs_of_a_shell_line(line, programs):
    assert programs_in(line) == programs


ON_TWO_DEVICES = """
import torch
from torch import nn
from greenproof.records import shadows
from greenproof.shadow import Shadow

def ordinary():
    inputs = torch.randn(4096, 8)
    targets, inputs = inputs @ torch.randn(8, 1), (inputs - inputs.mean(0)) / inputs.std(0)
    model = nn.Linear(8, 1).to("sim")
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in zip(inputs[:24].split(8), targets[:24].split(8)):
        (model(x.to("sim")) - y.to("sim")).square().mean().backward()
        optimizer.step()

def beside(work):
    return lambda: (ordinary(), work())

x = torch.ones(64, 64)
torch.jit.trace(nn.Sequential(nn.Linear(64, 2)), x).save("model.pt")
loaded = torch.jit.load("model.pt")
for work in (
    ordinary,
    beside(lambda: nn.Linear(64, 2)(x)),
    beside(torch.inference_mode()(lambda: nn.Linear(64, 2, bias=False)(x))),
    beside(torch.autocast("cpu")(lambda: nn.Linear(64, 2)(x))),
    beside(lambda: loaded(x.detach()).detach()),
    beside(lambda: x.clone().requires_grad_().tanh().sum().backward()),
    lambda: (torch.ones(1, device="sim") + 1, x.tanh(), x.cos()),
):
    with Shadow("sim-cuda") as seen:
        work()
    print(shadows.exit_code(seen.result), *(gap.name for gap in shadows.gaps(seen.result)))
"""


def test_the_host_may_prepare_data_but_not_take_the_work(shell):
    done = shell.python(shell.write("p.py", ON_TWO_DEVICES))
    assert done.out.splitlines() == ["0", *["4 cpu"] * 6], done.err


def test_work_on_another_accelerator_is_a_gap(gaps_of):
    _, seen = gaps_of(int)
    seen.result.other_devices["cuda:1"] = 1
    assert [gap.name for gap in shadows.open_gaps(seen.result)] == ["cuda:1"]


def test_a_kind_that_was_added_to_the_standard_manager_is_not_standard(monkeypatch):
    assert all(children._is_standard(name, *each) for name, each in SyncManager._registry.items())
    monkeypatch.setitem(SyncManager._registry, "model", (nn.Linear,))
    assert not children._is_standard("model", nn.Linear)
