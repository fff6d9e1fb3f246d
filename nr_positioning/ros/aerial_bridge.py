"""The aerial_bridge node, which estimates the channels in NVIDIA Aerial's SRS symbols and publishes Csi messages."""

from typing import Any, override

from nr_positioning.ros.bridge.cell_parameters import declare_cell_parameters
from nr_positioning.ros.bridge.node import PORT_LIMITS, BridgeNode
from nr_positioning.ros.common.node import run_node
from nr_positioning.sources.aerial.connection import AgentAddress, create_aerial_source
from nr_positioning.sources.aerial.slot import AerialCellConfig
from nr_positioning.sources.client import LiveSource

DEFAULT_ADDRESS = AgentAddress()


class AerialBridgeNode(BridgeNode):
    """The bridge to Aerial's E3 agent."""

    def __init__(self, **options: Any) -> None:
        super().__init__("aerial_bridge", **options)

    @override
    def _declare_source(self) -> LiveSource:
        address = AgentAddress(
            self._declare_host(DEFAULT_ADDRESS.host, "Address of the E3 agent, which must share this host's memory."),
            self.declare_and_get_parameter("port", DEFAULT_ADDRESS.setup_port, "Aerial's e3_rep_port.", PORT_LIMITS),
            self.declare_and_get_parameter(
                "indication_port", DEFAULT_ADDRESS.indication_port, "Aerial's e3_pub_port.", PORT_LIMITS
            ),
            self.declare_and_get_parameter(
                "command_port", DEFAULT_ADDRESS.command_port, "Aerial's e3_sub_port.", PORT_LIMITS
            ),
        )
        cell = declare_cell_parameters(self, AerialCellConfig)
        self._tai_offset_s = cell.tai_offset_s
        return create_aerial_source(address, cell)

    @override
    def _measure_clock_offset_s(self) -> float:
        """Return the offset, without `tai_offset_s` if this host's clock keeps TAI, as that of Aerial's host does."""
        offset_s = super()._measure_clock_offset_s()
        return min(offset_s, offset_s - self._tai_offset_s, key=abs)


def main() -> None:
    """Run the aerial_bridge node."""
    run_node(AerialBridgeNode)
