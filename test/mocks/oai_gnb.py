"""A mock of an OAI gNB's T tracer, on loopback. It shares no code with the parser under test."""

import queue
import select
import socket
import struct
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

SMOOTHED_EVENT = "GNB_PHY_UL_FREQ_CHANNEL_ESTIMATE"
LEAST_SQUARES_EVENT = "GNB_PHY_SRS_LS_ESTIMATE"
FIELDS_2026 = ("gNB_ID", "rnti", "frame", "subframe", "antenna", "port")
FIELDS_2025 = FIELDS_2026[:-1]
START_NS = 1_750_000_000 * 10**9
DATABASE_PART_BYTES = 9999
MAX_COMPENSATED_DELAY_SAMPLES = 20
CELL_PARAMETERS = {  # the bridge's parameters for the default OaiRelease
    "carrier_hz": 2.565e9,
    "subcarrier_spacing_hz": 30e3,
    "resource_blocks": 273,
    "antennas": 4,
    "antenna_spacing_m": 0.0584,
}


def encode_record(event_id, payload=b"", stamp_ns=START_NS):
    return struct.pack("<iqqi", 20 + len(payload), *divmod(stamp_ns, 10**9), event_id) + payload


def encode_buffer(data):
    return struct.pack("<i", len(data)) + data


def round_down(values):
    """Round both components of the complex `values` down, as a right shift does."""
    return np.floor(values.real) + 1j * np.floor(values.imag)


@dataclass(frozen=True)
class OaiRelease:
    """The event format and arithmetic of an OAI release, and the SRS configuration of a cell."""

    fields: tuple = FIELDS_2026
    event_name: str = SMOOTHED_EVENT
    event_id: int = 33
    event_count: int = 600
    bin_order: str = "centred"  # least squares is "dc_first" up to 2026.w36, then "lowest_first"
    resource_blocks: int = 273
    fft_size: int = 4096
    comb: int = 2
    first_pilot_subcarrier: int = 0
    symbol_count: int = 1
    port_count: int = 1
    shifts_after_sum: bool = False  # nr_srs_ls_channel_estimation does from 2026.w45; before, it shifts each product

    def encode_event_database(self):
        """Encode the records that start a stream. They include lines that resemble an ID line but are none."""
        entries = [
            f"ID = OTHER_{event_id}\n    DESC = not ID = this\n    FORMAT = string,log\n"
            for event_id in range(self.event_count)
        ]
        int_fields = "".join(f"int,{name} : " for name in self.fields)
        entries[self.event_id] = (
            f"#ID = COMMENT\nID = {self.event_name}\n    GROUP = ALL\n    FORMAT = {int_fields}buffer,chest\n"
        )
        text = "".join(entries).encode()
        parts = [text[offset : offset + DATABASE_PART_BYTES] for offset in range(0, len(text), DATABASE_PART_BYTES)]
        return b"".join(encode_record(-1, encode_buffer(part)) for part in parts) + encode_record(-2)

    def compute_fft_bins(self, pilots):
        """Compute OAI's int16 estimate, [antennas, symbols, FFT size, I and Q], from `pilots`, [antennas, pilots]."""
        # 2 rad per symbol is far more than a UE's frequency offset causes.
        symbol_rotation = np.exp(2j * np.arange(self.symbol_count))[:, None]
        products = (pilots[:, None] * symbol_rotation / self.port_count).reshape(
            len(pilots), self.symbol_count, -1, self.port_count
        )
        # The sum over adjacent pilots separates the UE's ports.
        despread = round_down(products.sum(-1)) if self.shifts_after_sum else round_down(products).sum(-1)
        band = np.repeat(despread, self.port_count * self.comb, axis=-1)
        if self.event_name == SMOOTHED_EVENT:
            band = self._smooth_estimate(band)
        half_carrier_bins = 6 * self.resource_blocks
        dc_bins = {"centred": self.fft_size // 2, "dc_first": self.fft_size, "lowest_first": half_carrier_bins}
        first_bin = dc_bins[self.bin_order] - half_carrier_bins + self.first_pilot_subcarrier
        grid = np.zeros((len(band), self.symbol_count, self.fft_size), complex)
        grid[:, :, (first_bin + np.arange(band.shape[-1])) % self.fft_size] = band
        return np.stack([grid.real, grid.imag], axis=-1).clip(-32768, 32767).astype("<i2")

    def _smooth_estimate(self, band):
        """Remove the strongest delay from `band` in whole samples, apply a filter with even outputs, and restore it."""
        peak_index = abs(np.fft.ifft(band[:, 0], self.fft_size)).max(0).argmax()
        peak_delay = (peak_index + self.fft_size // 2) % self.fft_size - self.fft_size // 2
        delay = np.clip(peak_delay, -MAX_COMPENSATED_DELAY_SAMPLES, MAX_COMPENSATED_DELAY_SAMPLES)
        rotation = np.round(256 * np.exp(2j * np.pi * delay * np.arange(band.shape[-1]) / self.fft_size)) / 256
        pilots = np.pad(round_down(band * rotation)[..., :: self.comb], [(0, 0), (0, 0), (1, 1)], "edge")
        quarter = 2 * round_down(pilots / 8 + 0.5 + 0.5j)
        half = 2 * round_down(pilots / 4 + 0.5 + 0.5j)
        smoothed = np.repeat(half[..., 1:-1] + half[..., 2:], self.comb, axis=-1)
        smoothed[..., :: self.comb] = quarter[..., :-2] + half[..., 1:-1] + quarter[..., 2:]
        return round_down(smoothed * rotation.conj())

    def encode_events(self, bins, rnti=0x4601, stamp_ns=START_NS):
        """Encode `bins` as one record for each antenna and port. Ports above 0 have the antenna order reversed."""
        records = []
        for antenna in range(len(bins)):
            for port in range(self.port_count):
                values = {"rnti": rnti, "frame": stamp_ns // 10**7 % 1024, "antenna": antenna, "port": port}
                int_fields = b"".join(struct.pack("<i", values.get(name, 0)) for name in self.fields)
                payload = int_fields + encode_buffer(bins[-1 - antenna if port else antenna].tobytes())
                records.append(encode_record(self.event_id, payload, stamp_ns + 1000 * len(records)))
        return records

    def encode_occasion(self, pilots, rnti=0x4601, stamp_ns=START_NS):
        return b"".join(self.encode_events(self.compute_fft_bins(pilots), rnti, stamp_ns))


def scale_to_int16(csi):
    """Scale `csi` to 500 int16 steps rms, as a receiver's gain control would."""
    return csi * (500 / np.sqrt(np.mean(abs(csi) ** 2)))


class MockGnb:
    """Serves one client at a time, queues without limit, and splits the stream at random offsets.

    `protocol_violations` lists the client messages that could crash the real tracer.
    """

    def __init__(self, release=None, seed=0):
        self.release = release or OaiRelease()
        self.event_database_bytes = self.release.encode_event_database()
        self.protocol_violations = []
        self.enabled_event_ids = []  # one list for each client
        self.tracing_started = threading.Event()
        self._rng = np.random.default_rng(seed)
        self._queue = queue.Queue()
        self._is_stopped = False
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        self._orphaned_sockets = []
        self._thread = threading.Thread(target=self._accept_clients, daemon=True)
        self._thread.start()

    @property
    def pending_count(self):
        return self._queue.unfinished_tasks

    def send_bytes(self, data):
        self._queue.put(data)

    def send_srs_occasion(self, pilots, rnti=0x4601, stamp_ns=None):
        self.send_bytes(self.release.encode_occasion(pilots, rnti, stamp_ns or time.time_ns()))

    def simulate_restart(self):
        self.tracing_started.clear()
        self._queue.put("restart")

    def simulate_crash(self):
        """Keep the connection open but idle, as a crashed gNB's tracer does, and accept a new client."""
        self.tracing_started.clear()
        self._queue.put("crash")

    def close(self):
        self._is_stopped = True
        self.simulate_restart()
        self._server.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        for open_socket in (self._server, *self._orphaned_sockets):
            open_socket.close()

    def _accept_clients(self):
        while not self._is_stopped:
            with suppress(OSError), self._server.accept()[0] as client:
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._send_in_chunks(client, self.event_database_bytes)
                if self._read_enable_message(client):
                    self.tracing_started.set()
                    self._forward_queue(client)

    def _read_enable_message(self, client):
        header = client.recv(5, socket.MSG_WAITALL)
        command, count = struct.unpack("<Bi", header) if len(header) == 5 else (None, 0)
        if command != 1 or not 0 <= count <= self.release.event_count:
            self.protocol_violations.append(f"the client's first message starts with {header!r}")
            return False
        flags = np.frombuffer(client.recv(4 * count, socket.MSG_WAITALL) if count else b"", "<i4")
        self.enabled_event_ids.append(np.flatnonzero(flags).tolist())
        return bool(self.enabled_event_ids[-1])

    def _forward_queue(self, client):
        while not select.select([client], [], [], 0)[0]:  # until the client disconnects
            try:
                data = self._queue.get(timeout=0.02)
            except queue.Empty:
                continue
            try:
                if data == "crash":
                    self._orphaned_sockets.append(client.dup())
                if isinstance(data, str):
                    return
                self._send_in_chunks(client, data)
            finally:
                self._queue.task_done()

    def _send_in_chunks(self, client, data):
        offset = 0
        while offset < len(data):
            size = int(2 ** self._rng.uniform(0, 17))
            client.sendall(data[offset : offset + size])
            offset += size
