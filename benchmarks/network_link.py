"""A radio link between two network namespaces, with delay, loss and a partition. It needs root, but no netem."""

import fcntl
import heapq
import os
import random
import select
import struct
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

CELL_ADDRESS = "192.0.2.1"  # reserved for documentation; it exists only inside the benchmark's namespaces
TUNSETIFF = 0x400454CA  # from linux/if_tun.h, as are the flags
TUN_FLAGS = 0x0001 | 0x1000  # IFF_TUN | IFF_NO_PI
MTU_BYTES = 1400
POLL_PERIOD_S = 0.1
DESTINATION_OFFSET = 16  # of the address in an IPv4 header
FIRST_MULTICAST_OCTET = 224


@dataclass(frozen=True)
class LinkConditions:
    """The impairments in each direction of a link."""

    delay_s: tuple[float, float]  # the limits of a uniform distribution, so packets are also reordered
    loss_probability: float
    partition_s: tuple[float, float]  # the start and the end, from the start of the run


class RadioLink:
    """Joins this namespace to that of the process `pid`, which gets `address`, by two TUN devices named after `name`.

    Like a 5G core, it forwards only unicast IPv4. Packets move only while `relay_packets` runs.
    """

    def __init__(self, name: str, pid: int, address: str, conditions: LinkConditions) -> None:
        self.start_s = float("inf")  # the Unix time at which the run starts
        self.downlink_bytes = 0  # offered during the run
        self._conditions = conditions
        self._cell_fd = _open_tun_device(f"{name}0")
        self._robot_fd = _open_tun_device(f"{name}1")
        _configure_device(f"{name}0", CELL_ADDRESS, address, [])
        subprocess.run(["ip", "link", "set", "dev", f"{name}1", "netns", str(pid)], check=True)
        in_robot = ["nsenter", "--net", "--target", str(pid)]
        _configure_device(f"{name}1", address, CELL_ADDRESS, in_robot)
        subprocess.run([*in_robot, "ip", "route", "add", "default", "dev", f"{name}1"], check=True)

    def relay_packets(self) -> None:
        """Forward packets in both directions, until the robot's namespace ends and removes its device."""
        with suppress(OSError):
            self._forward_packets()

    def _forward_packets(self) -> None:
        """Forward packets with the link's conditions. Raise OSError once a device is gone."""
        rng = random.Random(0)
        peer_fds = {self._cell_fd: self._robot_fd, self._robot_fd: self._cell_fd}
        queue: list[tuple[float, int, bytes]] = []  # a heap of delivery times, destinations and packets
        partition_start_s, partition_end_s = self._conditions.partition_s
        while True:
            timeout_s = max(queue[0][0] - time.time(), 0) if queue else POLL_PERIOD_S
            readable_fds, _, _ = select.select(list(peer_fds), [], [], timeout_s)
            for fd in readable_fds:
                packet = os.read(fd, MTU_BYTES)
                elapsed_s = time.time() - self.start_s
                if packet[0] >> 4 != 4 or packet[DESTINATION_OFFSET] >= FIRST_MULTICAST_OCTET:
                    continue
                if fd == self._cell_fd and elapsed_s > 0:
                    self.downlink_bytes += len(packet)
                if partition_start_s <= elapsed_s < partition_end_s or rng.random() < self._conditions.loss_probability:
                    continue
                heapq.heappush(queue, (time.time() + rng.uniform(*self._conditions.delay_s), peer_fds[fd], packet))
            while queue and queue[0][0] <= time.time():
                _, destination_fd, packet = heapq.heappop(queue)
                os.write(destination_fd, packet)


def _open_tun_device(name: str) -> int:
    """Create the TUN device `name` in this namespace, and return its file descriptor."""
    fd = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(fd, TUNSETIFF, struct.pack("16sH22x", name.encode(), TUN_FLAGS))
    return fd


def _configure_device(name: str, address: str, peer_address: str, prefix: list[str]) -> None:
    """Bring up the device `name` from `address` to `peer_address`. The command `prefix` selects its namespace."""
    subprocess.run([*prefix, "ip", "address", "add", address, "peer", peer_address, "dev", name], check=True)
    subprocess.run([*prefix, "ip", "link", "set", "dev", name, "mtu", str(MTU_BYTES), "up"], check=True)
