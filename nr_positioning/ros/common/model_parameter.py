"""The parameter `model`, which can be set while a node runs."""

from collections.abc import Callable
from pathlib import Path

from rcl_interfaces.msg import SetParametersResult
from rclpy.parameter import Parameter

from nr_positioning.core.errors import Refusal
from nr_positioning.estimation.model.model import Model
from nr_positioning.estimation.model.model_file import load_model
from nr_positioning.ros.common.node import BaseNode

PARAMETER_NAME = "model"


def declare_model_parameter(node: BaseNode, description: str, replace_model: Callable[[Model], None]) -> str:
    """Declare `model` on `node` with `description`, and return its initial value.

    Whenever it is set later, also to the same path, the file is read and passed to `replace_model`. If either raises
    a Refusal, the request fails with that message, and the node keeps its model.
    """
    initial_path = node.declare_and_get_parameter(PARAMETER_NAME, "", description, is_writable=True)

    def handle_parameters(parameters: list[Parameter]) -> SetParametersResult:
        """Load the model that `parameters` name, if any."""
        for parameter in parameters:
            if parameter.name != PARAMETER_NAME:
                continue
            path = parameter.value
            if not (isinstance(path, str) and path):
                return SetParametersResult(successful=False, reason="model must be the path of a model file")
            try:
                model = load_model(Path(path))
                replace_model(model)
            except Refusal as error:
                return SetParametersResult(successful=False, reason=str(error))
            node.get_logger().info(f"changed to model {model.id}, from {path}")
        return SetParametersResult(successful=True)

    node.add_on_set_parameters_callback(handle_parameters)
    return initial_path
