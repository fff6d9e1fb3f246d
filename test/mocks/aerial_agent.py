"""A writer of Aerial's traces, and a mock of its E3 agent on loopback. They share no code with the readers."""

import itertools
import json
import os
import struct
import threading
import time
import uuid
from pathlib import Path

import numpy as np
import zmq
from srs_signals import START_NS, compute_grid

TAI_OFFSET_NS = 37 * 10**9
FIRST_GRID_SYMBOL = 8
ROW_BYTES = 4 * 6 * 3276 * 4
PUSCH_BUFFER_BYTES = (4000, 300, 20)
TRACE_HEADER = b"E3RT" + struct.pack("<III", 0x010200, 0x010100, 0)


def encode_row(ues, resource_blocks, antenna_count=4, **noise):
    """Encode the slot of `ues` as float16 [antennas, 6 symbols, 3276 subcarriers, I and Q]."""
    grid = compute_grid(ues, resource_blocks, antenna_count, **noise)[:, FIRST_GRID_SYMBOL:]
    row = np.zeros((antenna_count, 6, 2 * 3276), "<f2")
    row[..., : 24 * resource_blocks] = grid.view(np.float32)
    return row.tobytes()


def encode_blob(data):
    return struct.pack("<I", len(data)) + data


def encode_trace_record(tag, body):
    return struct.pack("<HHI", tag, 0, len(body)) + body


def encode_pusch_record():
    return encode_trace_record(1, bytes(34) + encode_blob(bytes(range(256))) + encode_blob(b""))


def encode_srs_record(ues, resource_blocks, stamp_ns=START_NS, cell_id=51, antenna_count=4, row=None):
    """Encode the trace record of the slot of `ues` at `stamp_ns`, which is in UTC."""
    tai_ns = stamp_ns + TAI_OFFSET_NS
    body = struct.pack("<QQHHHHH", tai_ns + 700_000, tai_ns, 1020, 3, cell_id, 1, antenna_count)
    body += struct.pack("<BBHH", FIRST_GRID_SYMBOL, 6, len(ues), resource_blocks)
    for ue in ues:
        body += struct.pack("<H4fB3f", ue.rnti, 30, 1, 1e-3, 0.08, 0, 1, 0, 9)
        body += bytes([ue.port_count, ue.symbol_count, 1, ue.comb, ue.comb_offset, ue.first_symbol, ue.cyclic_shift, 7])
        body += struct.pack("<HBBHHI3H2I", ue.first_block, ue.hopping_index, 2, 80, 3, 1, 9, 9, 9, 12, 8)
        body += struct.pack(
            "<HBBBHH", ue.sequence_id, ue.bandwidth_config, ue.bandwidth_index, ue.sequence_hopping, 5, 5
        )
    body += encode_blob(encode_row(ues, resource_blocks, antenna_count) if row is None else row)
    return encode_trace_record(2, body + (encode_blob(bytes(12)) + encode_blob(bytes(8))) * len(ues))


def describe_ue(ue):
    return {
        "rnti": ue.rnti,
        "srs_ant_ports": ue.port_count,
        "srs_n_syms": ue.symbol_count,
        "srs_comb_size": ue.comb,
        "srs_comb_offset": ue.comb_offset,
        "srs_start_sym": ue.first_symbol,
        "srs_cyclic_shift": ue.cyclic_shift,
        "srs_freq_shift": ue.first_block,
        "srs_freq_hopping": ue.hopping_index,
        "srs_sequence_id": ue.sequence_id,
        "srs_config_idx": ue.bandwidth_config,
        "srs_bandwidth_idx": ue.bandwidth_index,
        "srs_group_seq_hopping": ue.sequence_hopping,
    }


class MockAgent:
    """Answers setup and subscription requests, and announces each slot once for each subscription.

    Its shared memory has two buffers of `row_count` rows. `commands` lists the messages that clients have published.
    """

    def __init__(self, row_count=8, max_telemetry_id=86):
        self.commands = []
        self.memory_path = Path("/dev/shm", f"e3_test_{uuid.uuid4().hex}")
        self._row_count = row_count
        self._max_telemetry_id = max_telemetry_id
        self._ports = [0, 0, 0]
        self._lock = threading.Lock()
        self._start_server()

    @property
    def bridge_parameters(self):
        return dict(zip(("port", "indication_port", "command_port"), self._ports, strict=True))

    @property
    def has_subscriber(self):
        """Whether a subscription is active, and its client has had the response."""
        return bool(self._list_subscribers())

    def send_slot(self, ues, resource_blocks, stamp_ns=None, row=None, cell_id=51, **reference_overrides):
        """Write the slot of `ues` at `stamp_ns`, which is in UTC, to the next row and announce it."""
        buffer_index, row_index = divmod(next(self._row_indices) % (2 * self._row_count), self._row_count)
        offset = 200 + 2 * sum(PUSCH_BUFFER_BYTES) + (buffer_index * self._row_count + row_index) * ROW_BYTES
        os.pwrite(self._memory.fileno(), row or encode_row(ues, resource_blocks), offset)
        reference = {
            "shm_name": f"/{self.memory_path.name}",
            "srs_iq_buffer_index": buffer_index,
            "srs_iq_row_byte_offset": row_index * ROW_BYTES,
        }
        cell = {
            "cell_id": cell_id,
            "n_prb_ul_bwp": resource_blocks,
            "n_rx_ant_srs": 4,
            "srs_cell_start_sym": FIRST_GRID_SYMBOL,
            "srs_iq_samples": reference | reference_overrides,
            "ues": [describe_ue(ue) for ue in ues],
        }
        data = {"timestamp_tai": (stamp_ns or time.time_ns()) + TAI_OFFSET_NS, "cells": [cell]}
        for client_id in self._list_subscribers():
            self.publish_message({"type": "indicationMessage", "dAppIdentifier": client_id, "protocolData": data})

    def publish_message(self, message):
        with self._lock:
            self._publisher.send(message if isinstance(message, bytes) else json.dumps(message | {"id": 0}).encode())

    def simulate_restart(self):
        """Remove all clients, and replace the shared memory, as a new process on the same ports does."""
        self.close()
        self._start_server()

    def close(self):
        self._stop_event.set()
        self._thread.join()
        self._context.destroy(linger=0)
        self._memory.close()
        self.memory_path.unlink()

    def _start_server(self):
        buffer_bytes = self._row_count * ROW_BYTES
        self._memory = self.memory_path.open("xb", buffering=0)
        words = (0x010100, *PUSCH_BUFFER_BYTES, 1, 1, 1, 1, 1, buffer_bytes, ROW_BYTES // 2, self._row_count)
        self._memory.write(struct.pack("<12I", *words))
        self._memory.truncate(200 + 2 * sum(PUSCH_BUFFER_BYTES) + 2 * buffer_bytes)
        self._row_indices = itertools.count()
        self._client_ids = itertools.count(1)
        self._subscriptions = []  # each a client id and an expiry time
        self._context = zmq.Context()
        sockets = [self._context.socket(socket_type) for socket_type in (zmq.REP, zmq.XPUB, zmq.SUB)]
        for index, socket in enumerate(sockets):
            socket.bind(f"tcp://127.0.0.1:{self._ports[index] or '*'}")
            self._ports[index] = int(socket.last_endpoint.rpartition(b":")[2])
        self._replier, self._publisher, self._subscriber = sockets
        self._subscriber.subscribe(b"")
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._serve_clients, daemon=True)
        self._thread.start()

    def _list_subscribers(self):
        return [client_id for client_id, expiry_s in self._subscriptions if time.monotonic() < expiry_s]

    def _serve_clients(self):
        has_listener = False
        while not self._stop_event.is_set():
            readable_sockets, _, _ = zmq.select([self._replier, self._subscriber], [], [], 0.02)
            with self._lock:
                while self._publisher.poll(0):
                    has_listener = self._publisher.recv() == b"\x01"
            if self._replier in readable_sockets:
                self._answer_setup(self._replier.recv_json())
            if self._subscriber in readable_sockets:
                self._handle_command(self._subscriber.recv_json(), has_listener)

    def _answer_setup(self, request):
        is_valid = request["e3apProtocolVersion"] == "1.0.0" and {"dAppName", "dAppVersion", "vendor"} <= set(request)
        self._replier.send_json(
            {
                "type": "setupResponse",
                "requestId": request["id"],
                "responseCode": "positive" if is_valid else "negative",
                "dAppIdentifier": next(self._client_ids),
                "ranFunctionList": [{"telemetryIdentifierList": list(range(1, self._max_telemetry_id + 1))}],
            }
        )

    def _handle_command(self, command, has_listener):
        self.commands.append(command)
        client_id = command["dAppIdentifier"]
        if command["type"] == "releaseMessage":
            self._subscriptions = [entry for entry in self._subscriptions if entry[0] != client_id]
        elif has_listener:
            self.publish_message(
                {"type": "subscriptionResponse", "dAppIdentifier": client_id, "responseCode": "positive"}
            )
            self._subscriptions.append((client_id, time.monotonic() + command["subscriptionTime"]))
