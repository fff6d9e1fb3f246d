"""The oai_bridge node, which publishes the SRS channel estimates of an OpenAirInterface gNB as Csi messages."""

from typing import Any, override

from nr_positioning.ros.bridge.cell_parameters import declare_cell_parameters
from nr_positioning.ros.bridge.node import PORT_LIMITS, BridgeNode
from nr_positioning.ros.common.node import run_node
from nr_positioning.sources.client import LiveSource
from nr_positioning.sources.oai.cell import OaiCellConfig
from nr_positioning.sources.oai.connection import create_oai_source

DEFAULT_TRACER_PORT = 2021  # Specified by OAI: the default of --T_port.


class OaiBridgeNode(BridgeNode):
    """The bridge to OAI's T tracer."""

    def __init__(self, **options: Any) -> None:
        super().__init__("oai_bridge", required_parameters=("host",), **options)

    @override
    def _declare_source(self) -> LiveSource:
        host = self._declare_host("", "Name or address of the gNB's host. Required.")
        port = self.declare_and_get_parameter("port", DEFAULT_TRACER_PORT, "The gNB's --T_port.", PORT_LIMITS)
        return create_oai_source(host, port, declare_cell_parameters(self, OaiCellConfig))


def main() -> None:
    """Run the oai_bridge node."""
    run_node(OaiBridgeNode)
