"""Where runs live: a folder, or a URL in object storage. Either is used as a `Path`."""

import fcntl
import fnmatch
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

from trees.errors import BadInput, Failure
from trees.lineage import digest

# Root's sandboxes run as nobody, who cannot enter root's home.
_CACHES = "/var/cache" if os.geteuid() == 0 and os.uname().sysname == "Linux" else os.environ.get("XDG_CACHE_HOME")
# Set for our own children too, since a private Ray's workers start with another home.
CACHE = Path(os.environ.setdefault("ARBORL_CACHE", str(Path(_CACHES or Path.home() / ".cache", "arborl"))))
OUTAGE_SECONDS = 300.0  # for how long a write to object storage is tried again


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


def is_there(path: Path) -> bool:
    with _looking(path):
        return path.exists() if is_remote(path) else bool(path.stat())
    return False


def matching(folder: Path, pattern: str) -> list[Path]:
    with _looking(folder):
        if is_remote(folder):
            return list(folder.glob(pattern))
        first, _, rest = pattern.partition("/")
        paths = [folder / name for name in fnmatch.filter(os.listdir(folder), first)]
        return [inner for path in paths for inner in matching(path, rest)] if rest else paths
    return []


@contextmanager
def _looking(path: Path) -> Iterator[None]:
    """`exists` and `glob` take any error for "nothing there", so after one a run would start afresh."""
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            yield
    except OSError as error:
        raise Failure(f"{path} could not be read: {error.strerror or error}") from error


def write_whole(path: Path, content: bytes, durable: bool = True) -> None:
    """A reader finds all of the file, or none of it. One that need not be `durable` is tried only once."""
    scratch = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        if is_remote(path):
            _put(path, content) if durable else path.write_bytes(content)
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


def _put(path: Path, content: bytes) -> None:
    def again() -> None:  # during the outage, another writer may have taken the run over
        if not path.exists():
            path.write_bytes(content)
        elif path.read_bytes() != content:
            raise FileExistsError("the storage was out of reach, and now holds another version of it")

    _persist(partial(path.write_bytes, content), again)


def _persist(write: Callable[[], object], again: Callable[[], object] | None = None) -> None:
    """Outlast an outage. A refusal, or a missing bucket, will not pass."""
    deadline, pause = time.monotonic() + OUTAGE_SECONDS, 0.25
    while True:
        try:
            write()
            return
        except Exception as error:  # each storage library has errors of its own
            if isinstance(error, PermissionError | FileNotFoundError | FileExistsError) or time.monotonic() > deadline:
                raise
        time.sleep(pause)
        write, pause = again or write, min(2 * pause, 15)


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
    for path in source.iterdir():
        if path.is_dir():
            upload(path, folder / path.name)
        else:
            _persist(partial(folder.fs.put_file, str(path), f"{folder.path}/{path.name}"))


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """A folder on this machine, whose files end up in `folder`."""
    if not is_remote(folder):
        yield folder
        return
    (staged := CACHE / "staged").mkdir(parents=True, exist_ok=True)
    with open(CACHE / "staged.lock", "a+") as lock:
        with suppress(BlockingIOError):  # if nobody else is filling one, whatever is there was left by the killed
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for debris in staged.iterdir():
                remove(debris)
        fcntl.flock(lock, fcntl.LOCK_SH)
        with tempfile.TemporaryDirectory(dir=staged) as name:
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
    copy.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{copy.parent}.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not copy.exists():
            remove(scratch := copy.with_name("partial"))
            for older in sorted(copy.parent.iterdir(), key=os.path.getmtime)[: 1 - keep]:
                remove(older.rename(scratch))  # so that a kill leaves no part of it under its name
            scratch.mkdir(0o700)
            for name in files:
                (target := scratch / name.removeprefix(f"{folder.path}/")).parent.mkdir(parents=True, exist_ok=True)
                folder.fs.get_file(name, str(target))
            scratch.rename(copy)
        os.utime(copy)
    return copy
