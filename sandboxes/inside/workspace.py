"""The supervisor's work on files. It may meet anything that an agent left."""

import os
import stat


def nameless_file() -> int:
    """The Python that we mount into images is built without `memfd_create`."""
    descriptor = os.open(path := f"/arborl/.{os.urandom(8).hex()}", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    return descriptor


def remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        os.waitpid(os.posix_spawn("/bin/rm", ["rm", "-rf", "--", path], {}), 0)
    elif os.path.lexists(path):
        os.unlink(path)


def make_folder(path: str, owner: "tuple[int, int]", base: str = "") -> None:
    """Make a folder, in place of any link or file that stands on the way to it below `base`."""
    for part in path[len(base) :].split("/")[1:]:
        base += "/" + part
        if os.path.lexists(base) and not stat.S_ISDIR(os.lstat(base).st_mode):
            os.unlink(base)
        if not os.path.lexists(base):
            os.mkdir(base)
            os.chown(base, *owner)
        elif os.stat(base).st_mode & 0o500 != 0o500:
            os.chmod(base, os.stat(base).st_mode | 0o500)


def put(name: str, content: bytes, owner: "tuple[int, int]") -> None:
    path = os.path.abspath(name)
    make_folder(os.path.dirname(path), owner, "" if name.startswith("/") else os.getcwd().rstrip("/"))
    remove(path)
    mode = 0o755 if content.startswith((b"#!", b"\x7fELF")) else 0o644
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(content)
    os.chown(path, *owner)


def disarm(protected: "list[str]") -> None:
    """Remove what would hang a verifier, or pass the verifier's own files off as the agent's work."""
    root = os.getcwd()
    secrets = [f"{root}/{name}/" for name in protected if not name.startswith("/")]
    # Python would import a package, an extension or cached bytecode in place of a verifier's module.
    modules = {secret[:-4] for secret in secrets if secret.endswith(".py/")}
    doomed = []
    for folder, folders, files in os.walk(root):
        for path in (f"{folder}/{name}" for name in folders + files):
            mode = os.lstat(path).st_mode
            stem, _, suffix = os.path.basename(path).partition(".")
            shadows = (stem == "__init__" and folder in modules) or (
                suffix.endswith("so") and f"{folder}/{stem}" in modules
            )
            if (shadows or "/__pycache__/" in path + "/") and not stat.S_ISDIR(mode):
                doomed.append(path)
            elif stat.S_ISLNK(mode):
                first_hop = os.path.normpath(os.path.join(folder, os.readlink(path))).replace("//", "/")
                targets = [first_hop + "/", os.path.realpath(path).rstrip("/") + "/"]
                special = any(t.startswith(("/proc/", "/dev/", "/arborl/")) and t != "/dev/null/" for t in targets)
                reveals = targets[1] == "/" or any(secret.startswith(targets[1]) for secret in secrets)
                if special or reveals or path in modules:
                    doomed.append(path)
            elif stat.S_ISFIFO(mode):
                doomed.append(path)
    for path in doomed:
        os.unlink(path)
