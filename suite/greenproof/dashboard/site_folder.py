"""Puts a whole site into its folder, which may also hold other files, such as a git checkout's."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from greenproof.records import run_folder
from greenproof.support import files
from greenproof.support.errors import CommandError
from greenproof.support.text import listed

LISTING = "greenproof-files.txt"  # a line for each file that a build wrote: its digest and name
# Release 0.3.0 kept no listing. Its pages are known by their names and their footer.
_PAGE = re.compile(r"(index|compare|pool-.*|result-.*)\.html")
_FOOTER = b"<footer>Built by greenproof "
_ASSETS = "greenproof.css", "greenproof.js", "asv-defaults.js", "plotly.min.js"


def _line(folder: Path, name: str) -> str:
    """git may change line endings, and that makes no file somebody else's."""
    content = (folder / name).read_bytes().replace(b"\r", b"")
    return f"{hashlib.sha256(content).hexdigest()} {name}"


def _names(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def _is_inside(out: Path, name: str) -> bool:
    """A file that no link and no `..` leads to."""
    path = out / name
    return path.is_file() and path.resolve() == path and path.is_relative_to(out)


def _listed(out: Path) -> set[str]:
    """A file that was edited since it was written is no longer ours."""
    lines = (out / LISTING).read_text("utf-8", "replace").splitlines()
    if not all(re.fullmatch(r"[0-9a-f]{64} .+", line) for line in lines):
        raise CommandError(f"greenproof did not write {out / LISTING}. Move it, or change --out.")
    names = {line.partition(" ")[2] for line in lines}
    known = set(lines)
    return {name for name in names if _is_inside(out, name) and _line(out, name) in known}


def _unlisted(out: Path, new: set[str]) -> set[str]:
    """Of asv's files, only those that the new site also has are known to be asv's."""
    pages = {path.name for path in out.glob("*.html") if _PAGE.fullmatch(path.name)}
    ours = {n for n in pages if _is_inside(out, n) and _FOOTER in (out / n).read_bytes()}
    if "index.html" in ours:
        has_asv = b'href="asv/index.html"' in (out / "index.html").read_bytes()
        ours |= {*_ASSETS, *(name for name in new if has_asv and name.startswith("asv/"))}
    return {name for name in ours if _is_inside(out, name)}


def _is_in_the_way(out: Path, name: str) -> bool:
    folders = (out / parent for parent in Path(name).parents)
    is_blocked = any(each.is_symlink() or each.is_file() for each in folders)
    return is_blocked or (out / name).is_symlink() or (out / name).exists()


def _list(out: Path, lines: Iterable[str]) -> None:
    files.write_atomically(out / LISTING, "".join(f"{line}\n" for line in sorted(lines)))


def _publish(site: Path, out: Path) -> None:
    new = _names(site)
    ours = _listed(out) if (out / LISTING).is_file() else _unlisted(out, new)
    lines = {name: _line(site, name) for name in new}
    same = {name for name in new if _is_inside(out, name) and _line(out, name) == lines[name]}
    if foreign := sorted(name for name in new - ours - same if _is_in_the_way(out, name)):
        what = listed(f"the site would replace what greenproof did not write in {out}", foreign)
        raise CommandError(f"{what}. Move that away, or change --out.")
    # Both sites' files are listed meanwhile, so that the next build can finish one that is killed.
    _list(out, {*lines.values(), *(_line(out, name) for name in ours)})
    for name in sorted(new, key=lambda name: name == "index.html"):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).replace(out / name)
    for name in ours - new:
        (out / name).unlink()
        with suppress(OSError):  # a folder that still holds something stays
            for parent in Path(name).parents[:-1]:
                (out / parent).rmdir()
    _list(out, lines.values())


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """An empty folder to build in. Only if that succeeds do its files move into `out`."""
    out = out.resolve()
    with run_folder.writable(out), files.locked(out):
        with run_folder.writing_to(out):
            staging = run_folder.staging_in(out)
        with staging as site:
            yield Path(site)
            with run_folder.writing_to(out):
                _publish(Path(site), out)
