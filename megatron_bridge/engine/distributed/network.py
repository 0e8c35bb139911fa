"""Chooses Gloo's network interface.

By default Gloo listens on the address of the host's name, which may be loopback or unreachable from
other nodes. We use the interface that leads to the rendezvous, since that is known to work.
"""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from unittest.mock import patch
from urllib.parse import urlparse

from megatron_bridge.errors import first_line, is_lost_connection
from megatron_bridge.placement import Placement

VARIABLE = "GLOO_SOCKET_IFNAME"


def outward_address(placement: Placement) -> str | None:
    """This node's address on its route to the rendezvous, unless that is loopback."""
    address = _address_towards(_rendezvous_host(placement))
    return None if address is None or ipaddress.ip_address(address).is_loopback else address


def interface_problem() -> str | None:
    """What is wrong with the user's GLOO_SOCKET_IFNAME, if anything."""
    known = _interface_names()
    for name in os.environ.get(VARIABLE, "").split(","):
        if name and name.partition(":")[0] not in known:  # eth0:1 is a second address of eth0
            return (
                f"{VARIABLE} names {name}, and {socket.gethostname()} has only {', '.join(known)}. "
                "Set it to one of those, or unset it."
            )
    return None


def choose_interface(placement: Placement, peer: str | None) -> str | None:
    """`peer` is any rank's `outward_address`. None leaves the choice to the user, or to Gloo."""
    if os.environ.get(VARIABLE):
        return None
    if placement.on_one_machine or placement.world_size == 1:
        return next((name for name in _interface_names() if name in ("lo", "lo0")), None)
    # The rendezvous node may resolve its own name to loopback. It then uses its route to a peer.
    address = outward_address(placement) or _address_towards(peer or _rendezvous_host(placement))
    if address is None:
        return None
    import psutil  # only a job that spans nodes needs it

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return str(name)
    return None


@contextmanager
def gloo_on(interface: str | None) -> Iterator[None]:
    """Process groups created in this context use `interface`."""
    with patch.dict(os.environ, {VARIABLE: interface}) if interface else nullcontext():
        try:
            yield
        except RuntimeError as error:
            if "gloo" not in str(error).lower() or is_lost_connection(error):
                raise
            used = os.environ.get(VARIABLE) or "the address of its name"
            raise ConnectionError(
                f"Gloo cannot connect {socket.gethostname()} to the other ranks over {used} "
                f"({first_line(error)}). Set {VARIABLE} to an interface that reaches all nodes. "
                f"This one has {', '.join(_interface_names())}."
            ) from None


def _interface_names() -> list[str]:
    return [name for _, name in socket.if_nameindex()]


def _rendezvous_host(placement: Placement) -> str | None:
    if placement.on_one_machine:
        return None
    url = urlparse(placement.rendezvous)
    if url.scheme == "env":
        return os.environ.get("MASTER_ADDR")
    return url.hostname if url.scheme == "tcp" else None


def _address_towards(host: str | None) -> str | None:
    """Connecting a datagram socket looks up the route, and sends nothing."""
    if host is None:
        return None
    try:
        targets = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    except OSError:
        return None
    for family, kind, _, _, target in targets:
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0]).partition("%")[0]
    return None
