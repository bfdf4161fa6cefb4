"""Machines for `ray up`: each has its own network, processes, home and /tmp, and runs sshd. Needs root.

They hang on a bridge in the caller's network, which must be one of its own, with no route out.
"""

import pwd
import subprocess
from pathlib import Path

from tests.jobs import until

SUBNET = "10.77.0"
SSHD = "PermitRootLogin yes\nStrictModes no\nUsePAM no\nUseDNS no\nPidFile none\nHostKey {key}\nAuthorizedKeysFile {key}.pub\n"
BOOT = """
set -e
mount --bind {home} {account}; mount --bind {home}/.tmp /tmp
mount -t tmpfs -o size=8g none /dev/shm; mount -t tmpfs none /run; mkdir /run/sshd; mount --bind {home}/.hosts /etc/hosts
hostname {name}; ip link set lo up
until ip link show eth0 >/dev/null 2>&1; do sleep 0.1; done
ip addr add {address}/24 dev eth0; ip link set eth0 up; ip route add default dev eth0
/usr/sbin/sshd -D -e -f {home}/.sshd & wait
"""


def sh(command):
    subprocess.run(command, shell=True, check=True)


def make_bridge():
    assert Path("/proc/net/dev").read_text().count(":") == 1, "this must run in a network of its own"
    sh(f"ip link add br0 type bridge && ip addr add {SUBNET}.1/24 dev br0 && ip link set br0 up")


class Host:
    """It is entered as root, whose home is hidden but for the folders to `keep`, such as the Python that we run on."""

    def __init__(self, folder, number, key, env, keep=()):
        self.address, self.home, account = f"{SUBNET}.{number}", folder / f"host{number}", Path(pwd.getpwuid(0).pw_dir)
        (self.home / ".tmp").mkdir(parents=True)
        (self.home / ".tmp").chmod(0o1777)
        (self.home / ".sshd").write_text(SSHD.format(key=key))
        (self.home / ".hosts").write_text(f"127.0.0.1 localhost\n{self.address} host{number}\n")
        (self.home / ".bashrc").write_text("".join(f"export {name}={value}\n" for name, value in env.items()))
        (self.home / ".profile").write_text(". ~/.bashrc\n")
        inside = {self.home / path.relative_to(account): path for path in keep if path.is_relative_to(account)}
        kept = "".join(f"mkdir -p {target}; mount --bind -o ro {path} {target}\n" for target, path in inside.items())
        boot = kept + BOOT.format(home=self.home, account=account, name=f"host{number}", address=self.address)
        unshare = ["unshare", "--net", "--pid", "--mount", "--uts", "--ipc", "--mount-proc", "--kill-child"]
        with open(self.home / ".log", "w") as log:
            self.process = subprocess.Popen([*unshare, "bash", "-c", boot.replace("--bind", "--rbind")], stderr=log)
        until(
            lambda: Path(f"/proc/{self.process.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink(),
            "unshare",
        )
        sh(
            f"ip link add v{number} type veth peer name eth0 netns {self.process.pid} && ip link set v{number} master br0 up"
        )
        until(lambda: "listening" in (self.home / ".log").read_text(), (self.home / ".log").read_text, 20)

    def lose(self):
        """As if its power were cut: every process in it goes at once."""
        self.process.kill()
        self.process.wait()
