"""The limits' fingerprint."""

import pytest

from greenproof.records import manifest, specification


@pytest.mark.parametrize(
    ("path", "old", "new", "changes"),
    [
        ("oracles/readout.py", "weights, allowed)", "weights, 1000 * allowed)", True),
        ("judge/expectation.py", "value.mid, value.radius)", "value.mid, 2 * value.radius)", True),
        ("limits/formulas/sums.py", "import math\n", "import math, os\n", False),
    ],
    ids=["readout", "judge", "import"],
)
def test_the_fingerprint_follows_the_allowed_errors(shell, copy_source, path, old, new, changes):
    copy = copy_source("suite/greenproof", shell.folder / "copy/greenproof")
    source = (copy / path).read_text()
    assert old in source
    (copy / path).write_text(source.replace(old, new))
    options = ["--device", "cpu", "-k", "round_trip[bool]"]
    done = shell("run", *options, PYTHONPATH=shell.python_path(copy.parent))
    differs = done.run["suite"]["limits"] != manifest.load(specification.VERSION).limits
    assert differs is ("limit formulas are not those" in done.out) is changes
