"""Two hosts on this machine, each with its own network, mounts and name, joined by a cable."""

import ctypes
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest

_CLONE_FS = 0x200


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    pid: int
    """A process that holds the namespaces. It ends when the tests do, even if they are killed."""

    def run(self, *command):
        within = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts"]
        done = subprocess.run([*within, *map(str, command)], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def enter(self):
        """Move the calling thread here, with the threads and processes that it starts later."""
        libc, folder = ctypes.CDLL(None), os.getcwd()
        assert libc.unshare(_CLONE_FS) == 0
        for kind in ("net", "uts", "mnt"):
            with open(f"/proc/{self.pid}/ns/{kind}") as namespace:
                assert libc.setns(namespace.fileno(), 0) == 0
        os.chdir(folder)


@contextmanager
def two_hosts():
    """Each has the interfaces `lo`, `cable`, and `idle`, which has no address."""
    if not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        pytest.skip("separate hosts need Linux, with iproute2 and util-linux")
    with ExitStack() as stack:
        hosts = [stack.enter_context(_host(number)) for number in range(2)]
        first, second = hosts
        first.run(*f"ip link add cable type veth peer name cable netns {second.pid}".split())
        for host in hosts:
            host.run("ip", "link", "add", "idle", "type", "veth", "peer", "name", "idle-end")
            host.run("ip", "address", "add", f"{host.address}/24", "dev", "cable")
            for interface in ("lo", "cable"):
                host.run("ip", "link", "set", interface, "up")
        yield hosts


@contextmanager
def _host(number):
    name = f"host{number}"
    hold = f"hostname {name} && echo ready && exec cat"
    command = ["unshare", "--net", "--uts", "--mount", "--propagation=private", "sh", "-c", hold]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip(f"cannot make namespaces: {holder.stderr.read().strip()}")
        yield Host(name, f"192.0.2.{number + 1}", holder.pid)
