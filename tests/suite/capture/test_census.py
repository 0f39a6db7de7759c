"""The census sees each transfer and each wait."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from greenproof.capture import census
from greenproof.capture.call import HOST

TRANSFERS = {
    "x.sum().item()": "read",
    "x.cpu()": "read",
    "x.tolist()": "read",
    "bool(x.sum() > 0)": "read",
    "x[x > 0]": "read",
    "x.nonzero()": "read",
    "torch.linalg.cholesky(x)": "read",
    "torch.equal(x, x)": "read",
    "host.to('sim')": "upload",
    "x.copy_(host)": "upload",
    "x[index]": "upload",
    "torch.tensor([1.0], device='sim')": "upload",
    "x.to('cpu', non_blocking=True)": "read",
    "host.to('sim', non_blocking=True)": "",
    "host + 1": "host",
    "x * 2 + torch.tensor(1.0)": "",
    "x[on_device]": "",
}


def test_the_census_sees_each_kind_of_transfer(shell):
    script = f"""
        import torch
        from greenproof.capture import census
        from greenproof import emulator
        emulator.install("sim-cuda")
        host, index = torch.eye(3), torch.tensor([0, 1])
        x, on_device = host.to("sim"), index.to("sim")
        for code in {list(TRANSFERS)}:
            with census.Census(x.device) as taken:
                eval(compile(code, "my/code.py", "eval"))
            print(*[f"{{e.kind}} {{e.site}}" for e in taken.events if e.kind != "device"])
    """
    seen = shell.python(shell.write("census_test.py", script)).out.splitlines()
    assert dict(zip(TRANSFERS, seen, strict=True)) == {
        code: kind and f"{kind} my/code.py:1" for code, kind in TRANSFERS.items()
    }


@pytest.mark.parametrize("wording", ["called a synchronizing CUDA operation", "another wording"])
def test_sync_debug_mode_is_counted_only_once_it_has_seen_a_known_wait(monkeypatch, wording):
    """Against a stand-in for torch.cuda, with the warning's text from torch's source."""
    modes = []
    module = SimpleNamespace(get_sync_debug_mode=lambda: 0, set_sync_debug_mode=modes.append)
    monkeypatch.setattr(torch.Tensor, "item", lambda _: warnings.warn(wording, stacklevel=1))

    def count():
        with census.runtime_waits(SimpleNamespace(module=module), HOST) as sites:
            torch.ones(1).item(), torch.ones(1).item()
            warnings.warn("a prototype feature", stacklevel=1)
        return len(sites)

    if wording == "another wording":
        with pytest.raises(RuntimeError, match="did not report the wait"):
            count()
    else:
        assert count() == 2
    assert modes == ["warn", 0]
