"""Where runs live: a folder, or a URL in object storage. Either is used as a `Path`."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from trees.errors import BadInput, Failure
from trees.lineage import digest

# Root's sandboxes run as nobody, who cannot enter root's home.
_CACHES = "/var/cache" if os.geteuid() == 0 and os.uname().sysname == "Linux" else os.environ.get("XDG_CACHE_HOME")
# Set for our own children too, since a private Ray's actors have another home.
CACHE = Path(os.environ.setdefault("ARBORL_CACHE", str(Path(_CACHES or Path.home() / ".cache", "arborl"))))


def location(name: object) -> Path:
    if "://" not in str(name):
        return Path(cast(str, name))
    from upath import UPath

    try:
        path: Any = UPath(str(name).rstrip("/"), use_listings_cache=False)
        path.fs  # noqa: B018 (it fails here if the library for it is missing)
    except (ImportError, ValueError) as error:
        raise BadInput(f"{name}: {error}. For s3://, install arborl[s3]") from error
    return path


def is_remote(path: Path) -> bool:
    return "://" in str(path)


def write_whole(path: Path, content: bytes, durable: bool = True) -> None:
    """A reader finds all of the file, or none of it."""
    scratch = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        if is_remote(path):
            path.write_bytes(content)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.write_bytes(content)
        if durable:
            sync(scratch)
        scratch.replace(path)
        if durable:
            sync(path.parent)
    except Exception as error:  # each storage library has errors of its own
        with suppress(OSError):
            None if is_remote(path) else scratch.unlink()
        raise Failure(f"{path} could not be written: {getattr(error, 'strerror', None) or error}") from error


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(folder: Any) -> None:
    if not is_remote(folder):
        shutil.rmtree(folder, ignore_errors=True)
    elif files := folder.fs.find(folder.path + "/"):
        folder.fs.rm(files)


def upload(source: Path, folder: Any) -> None:
    for file in (path for path in source.rglob("*") if path.is_file()):
        folder.fs.put_file(str(file), f"{folder.path}/{file.relative_to(source)}")


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """A folder on this machine, whose files end up in `folder`."""
    if not is_remote(folder):
        yield folder
        return
    (CACHE / "staged").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE / "staged") as name:
        yield Path(name)
        upload(Path(name), folder)


def fetched(folder: Any, keep: int = 3) -> Path:
    """The folder itself, or a copy of it on this machine. Of those that lie side by side, the latest few are kept."""
    if not is_remote(folder):
        return folder
    files = folder.fs.find(folder.path + "/", detail=True)
    copy = (
        CACHE / "fetched" / digest(str(folder.parent)) / digest(*(f"{n} {f.get('ETag', f)}" for n, f in files.items()))
    )
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        for older in sorted(copy.parent.iterdir(), key=os.path.getmtime)[: 1 - keep]:
            remove(older)
        scratch = Path(tempfile.mkdtemp(dir=copy.parent))
        for name in files:
            (target := scratch / name.removeprefix(f"{folder.path}/")).parent.mkdir(parents=True, exist_ok=True)
            folder.fs.get_file(name, str(target))
        try:
            scratch.rename(copy)
        except OSError:  # another process was first
            remove(scratch)
    return copy
