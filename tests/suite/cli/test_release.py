"""The product as a stranger meets it: installed, and by its documents."""

import os
import re
import runpy
import shlex
import subprocess
import sys

import pytest

from greenproof import cli


def blocks(path, language):
    return re.findall(rf"^```{language}\n(.*?)^```", path.read_text(), re.MULTILINE | re.DOTALL)


def documents(root):
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def test_every_documented_command_parses(root):
    lines = [line for path in documents(root) for b in blocks(path, "sh") for line in b.split("\n")]
    found = [m[1] for line in lines if (m := re.match(r"(?:\w+=\S+ )*greenproof (.*)", line))]
    handlers = {cli.parse(shlex.split(each, comments=True)).handler for each in found}
    assert {"_run", "_bench", "_pack", "_verify", "_report"} <= {h.__name__ for h in handlers}


def test_the_reference_is_that_of_the_code(root):
    pages = runpy.run_path(str(root / "tools/reference.py"))["pages"]()
    assert [path.name for path, text in pages.items() if path.read_text() != text] == []


def test_every_python_example_runs(shell, root):
    """A fragment that cannot run alone is marked as `py`."""
    examples = {path.stem: blocks(path, "python") for path in root.glob("docs/*.md")}
    for name, found in examples.items():
        shell.write(f"test_{name}.py", "\n".join(found))
    done = shell.python("-m", "pytest", "-q", "-k", "float32")
    assert (done.code, sum(map(len, examples.values())) >= 5) == (0, True), done.out


def test_every_link_between_documents_leads_somewhere(root):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    for path in [*documents(root), root / "REPORT.md", root / "CHANGELOG.md"]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", path.read_text()):
            target = path.parent / name if name else path
            assert target.exists(), (path.name, name)
            assert not anchor or anchor in anchors(target), (path.name, name, anchor)


@pytest.mark.parametrize(
    "words", ["rnu", "run --devcie cpu", "run -hybrid", "verify", "report --chek", "bench --quik"]
)
def test_a_mistyped_command_is_never_a_pass(shell, words):
    assert (shell(*words.split()).code, [*shell.folder.iterdir()]) == (2, [])


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_colour_is_for_terminals_without_no_color(shell, stored, no_color, coloured):
    words, (ours, theirs) = ["show", str(stored / "format-1")], os.openpty()
    variables = os.environ | {"NO_COLOR": no_color, "TERM": "xterm"}
    subprocess.run([sys.executable, "-m", "greenproof", *words], stdout=theirs, env=variables)
    assert (b"\x1b[" in os.read(ours, 2**16)) is coloured
    assert "\x1b" not in shell(*words, NO_COLOR=no_color).out


def test_a_subject_is_judged_on_what_it_offers(shell, root):
    paths = os.pathsep.join([str(root / "examples"), os.environ.get("PYTHONPATH", "")])
    options = [
        "--subject",
        "own_solver:Subject",
        "--device",
        "cpu",
        "-k",
        "not ops. and not copies",
    ]
    done = shell("run", *options, PYTHONPATH=paths)
    assert {check["status"] for check in done.run["checks"]} == {"pass", "unsupported"}, done.out
    assert "leaves out 2.1, 2.2, 2.3 (in part)" in done.out


def bash(script, folder, **variables):
    done = subprocess.run(
        ["bash", "-c", script], cwd=folder, env=os.environ | variables, capture_output=True
    )
    return done.returncode, (done.stdout + done.stderr).decode()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "leaves", "words"),
    [
        ("vendors", "REPORT.md", "submitted | conformant-with-waivers"),
        ("tutorial", "greenproof-site/index.html", "badge conformant"),
    ],
)
def test_a_guide_from_its_first_command_to_its_last(shell, root, page, leaves, words):
    """Each line runs as written. One that should fail says so in its comment."""
    (shell.folder / "examples").symlink_to(root / "examples")
    shell.stand_in("python", f'exec {sys.executable} "$@"')
    path = shell.stand_in("greenproof", f'exec {sys.executable} -m greenproof "$@"')
    script = "set -e\n" + "".join(blocks(root / f"docs/{page}.md", "sh"))
    script = re.sub(r"(?m)^(.*?) +# exits with (\d).*", r"c=0; \1 || c=$?; test $c = \2", script)
    code, said = bash(script, shell.folder, PATH=path)
    assert code == 0, said
    assert words in (shell.folder / leaves).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installation_works_from_any_folder(shell, root, source):
    shell.write("project/pytest.ini", "[pytest]\naddopts = -k nothing -p absent")
    shell.write("project/conftest.py", "raise SystemExit")
    package = {"wheel": "greenproof-*.whl", "git": f"git+{root.as_uri()}"}[source]
    script = f"""set -e
        {sys.executable} -m venv venv && . venv/bin/activate
        git clone --quiet {root} clone && pip wheel --quiet --no-deps ./clone && rm -rf clone
        pip install --quiet torch==2.13.0 {package}
        cd project
        greenproof --version && greenproof doctor
        greenproof run --device cpu && greenproof bench --device cpu --quick
        greenproof pack greenproof-run --out s.zip && greenproof report --add s.zip
        greenproof compare greenproof-run greenproof-run && greenproof manifest
        echo 'import torch; torch.ones(9, 9).mm(torch.ones(9, 9))' > own.py
        greenproof shadow --device cpu --out shadowed own.py
        greenproof advise --device cpu --rows 2000 --anchors 32
        pip install --quiet jinja2 plotly && greenproof dashboard --results greenproof-run
    """
    code, said = bash(script, shell.folder, PYTHONPATH="")
    assert code == 0, said
    assert "| step, medium |" in (shell.folder / "project/report-details/timings.md").read_text()
