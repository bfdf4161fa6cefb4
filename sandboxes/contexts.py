"""The folders that images are built from, copied to nodes that do not have them."""

import io
import tarfile
from pathlib import Path

from trees.lineage import digest
from trees.storage import CACHE, remove


def archive_of(context: str) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.add(context, ".")
    return buffer.getvalue()


def receive(context: str, archive: bytes, run: str) -> None:
    remove(folder := _copy(context, run))
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        members.extractall(folder, filter="tar")


def local_folder(context: str, run: str) -> Path:
    return copy if (copy := _copy(context, run)).exists() else Path(context)


def _copy(context: str, run: str) -> Path:
    return CACHE / "contexts" / digest(run, context)
