"""The Python example of docs/other-gnbs.md, executed from the page."""

import re
import struct
import time
from pathlib import Path

import numpy as np
import pytest
from nr_positioning_msgs.msg import Fix

from nr_positioning.ros.positioning.node import PositioningNode

PAGE_PATH = Path(__file__).parents[2] / "docs/other-gnbs.md"


def encode_fapi_report(angle_rad, iq_representation, sample_dtype):
    """Encode the FAPI channel matrix of a plane wave from `angle_rad`: 2 UE ports, 4 antennas, 272 resource blocks."""
    steering_vector = np.exp(1j * np.pi * np.sin(angle_rad) * np.arange(4))
    first_port = 100 * np.outer(steering_vector, np.exp(-0.1j * np.arange(272)))
    channel = np.stack([first_port, first_port[::-1]])
    noise = np.random.default_rng(0).normal(0, 3, (*channel.shape, 2))
    samples = np.rint(np.stack([channel.real, channel.imag], axis=-1) + noise).astype(sample_dtype)
    return struct.pack("<BHHHH", iq_representation, 4, 2, 1, 272) + samples.tobytes()


@pytest.mark.parametrize(("iq_representation", "sample_dtype"), [(1, "<i2"), (0, "i1")], ids=["int16", "int8"])
def test_example_converts_fapi_report_to_correct_aoa(ros, iq_representation, sample_dtype):
    example = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE_PATH.read_text(), re.DOTALL)), example)

    class ClosablePublisher(example["CsiPublisher"]):
        def close(self):
            """Do nothing. The `ros` fixture calls this on every node."""

    angle_rad = 0.5
    csi = example["fapi_matrix"](encode_fapi_report(angle_rad, iq_representation, sample_dtype))
    ros.start_node(PositioningNode, method="first-path", require_calibration=False)
    publisher = ros.start_node(ClosablePublisher)
    fixes = ros.subscribe(Fix, "nr_fix")

    ros.publish_until(lambda: publisher.publish(csi, time.time_ns(), "agv"), lambda: fixes)

    assert (fixes[0].valid, fixes[0].ue_id, fixes[0].header.frame_id) == (True, "agv", "gnb")
    assert fixes[0].angle_rad == pytest.approx(angle_rad, abs=0.01)
