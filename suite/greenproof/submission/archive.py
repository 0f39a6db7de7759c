"""A ZIP file as names and contents in memory. Nothing is ever extracted or run."""

import io
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from greenproof.records import kept_calls
from greenproof.support import files, kinds
from greenproof.support.errors import CommandError, Exit

LARGEST_ARCHIVE = 256 * 2**20  # packed, and also unpacked
LARGEST_TEXT = 4 * 2**20  # any member but a reproducer's data or a kept call
MOST_MEMBERS = 2000

_NAME = re.compile(r"(\w[\w-]{0,39}/)?(\w[\w.-]{0,99})?", re.ASCII)
_END = struct.Struct("<4s6xHI4xH")  # signature, members, size of their list, length of the comment
_LONGEST_LISTING = 300  # bytes for one member
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError)


def largest(name: str) -> int:
    if name.startswith(f"{kept_calls.FOLDER}/"):
        return kept_calls.LARGEST
    return LARGEST_ARCHIVE if name.endswith(".npz") else LARGEST_TEXT


def packed(members: Mapping[str, bytes]) -> bytes:
    """The same members give the same bytes: no time, owner or system is recorded."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            info = zipfile.ZipInfo(name)
            info.create_system, info.external_attr = 3, (stat.S_IFREG | 0o644) << 16
            archive.writestr(info, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def write(path: Path, members: Mapping[str, bytes]) -> None:
    files.write_atomically(path, packed(members))


def _check_the_end(content: bytes) -> None:
    """Before zipfile sees it, since that reads a list of any length."""
    signature, members, listing, comment = _END.unpack(content[-_END.size :].rjust(_END.size))
    if not content.startswith(b"PK\3\4") or signature != b"PK\5\6" or comment:
        raise ValueError("it is not a ZIP file as `greenproof pack` writes it, or is cut short")
    is_zip64 = content[: -_END.size][-20:].startswith(b"PK\6\7")
    if is_zip64 or members > MOST_MEMBERS or listing > MOST_MEMBERS * _LONGEST_LISTING:
        raise ValueError(f"it has more than {MOST_MEMBERS:,} members, or is in ZIP64 form")


def _check_the_members(members: list[zipfile.ZipInfo]) -> None:
    if len(members) > MOST_MEMBERS:
        raise ValueError(f"it has more than {MOST_MEMBERS:,} members")
    if sum(member.file_size for member in members) > LARGEST_ARCHIVE:
        raise ValueError(f"it unpacks to more than {LARGEST_ARCHIVE // 2**20} MiB")
    if len({member.filename.lower() for member in members}) < len(members):
        raise ValueError("two members have the same name")
    for member in members:
        name = member.orig_filename
        if not name or not _NAME.fullmatch(name):
            raise ValueError(
                f"{name!r:.80} is not a plain name, at most one folder deep; it may have been "
                "zipped again inside a folder"
            )
        if stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
            raise ValueError(f"{name} is a link or a special file")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is neither stored nor deflated")
        if member.file_size > largest(name):
            raise ValueError(f"{name} is larger than {largest(name) // 2**20} MiB")


def _content(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as file:
        return file.read(member.file_size + 1)  # with no size, zipfile inflates before it counts


def read(path: Path) -> dict[str, bytes]:
    if path.is_dir():
        raise CommandError(f"{path} is a folder. Make a submission of it with `greenproof pack`.")
    return unpacked(files.read_bytes(path, LARGEST_ARCHIVE), str(path))


def unpacked(content: bytes, name: str) -> dict[str, bytes]:
    if not content.startswith(b"PK") and (found := kinds.of(content[: files.LARGEST_FILE])):
        raise kinds.refusal(name, found, "an archive")
    try:
        _check_the_end(content)
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            _check_the_members(members := archive.infolist())
            return {m.filename: _content(archive, m) for m in members if not m.is_dir()}
    except _DAMAGE as error:
        code = Exit.NOT_CONFORMANT if str(error).startswith("Bad CRC") else Exit.USAGE
        raise CommandError(
            f"{name} is not a sound archive: {str(error)[:200] or 'it is cut short'}. "
            "Ask for it to be packed and sent again.",
            code,
        ) from None
