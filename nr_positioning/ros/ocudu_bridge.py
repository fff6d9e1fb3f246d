"""The ocudu_bridge node, which estimates the channels in OCUDU's dump of SRS symbols and publishes Csi messages."""

import math
from pathlib import Path
from typing import Any, override

from nr_positioning.ros.bridge.cell_parameters import declare_cell_parameters
from nr_positioning.ros.bridge.node import BridgeNode
from nr_positioning.ros.common.node import run_node
from nr_positioning.sources.client import LiveSource
from nr_positioning.sources.ocudu.connection import create_ocudu_source
from nr_positioning.sources.srs.estimator import GridCellConfig


class OcuduBridgeNode(BridgeNode):
    """The bridge to OCUDU's dump and log."""

    def __init__(self, **options: Any) -> None:
        super().__init__("ocudu_bridge", required_parameters=("dump_path", "log_path"), **options)

    @override
    def _declare_source(self) -> LiveSource:
        dump_path = self.declare_and_get_parameter(
            "dump_path", "", "OCUDU's phy_rx_symbols_filename, on a tmpfs. The bridge frees what it has read. Required."
        )
        log_path = self.declare_and_get_parameter("log_path", "", "The filename of OCUDU's log. Required.")
        cell = declare_cell_parameters(self, GridCellConfig)
        return create_ocudu_source(Path(dump_path).expanduser(), Path(log_path).expanduser(), cell)

    @override
    def _measure_clock_offset_s(self) -> float:
        """Return NaN: the gNB shares this host's clock, and the buffering of its log would pass for an offset."""
        return math.nan


def main() -> None:
    """Run the ocudu_bridge node."""
    run_node(OcuduBridgeNode)
