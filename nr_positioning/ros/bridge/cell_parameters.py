"""The ROS parameters that describe a cell."""

from dataclasses import MISSING, fields
from enum import StrEnum
from typing import Any, get_type_hints

from nr_positioning.ros.common.node import BaseNode
from nr_positioning.sources.cell import CellConfig, parse_antenna_order


def declare_cell_parameters[Cell: CellConfig](node: BaseNode, cell_class: type[Cell]) -> Cell:
    """Declare a parameter on `node` for each field of `cell_class`, with its default, description and limits.

    Return their values, or raise ConfigurationError if they are invalid.
    """
    type_by_name = get_type_hints(cell_class)
    value_by_name: dict[str, Any] = {}
    for field in fields(cell_class):
        name = field.name
        field_type = type_by_name[name]
        default: Any = field.default
        description = cell_class.get_field_description(name)
        if default is MISSING:
            default = field_type()  # zero, which gives the parameter its type and is outside its limits
            description += " Required."

        if name == "antenna_order":  # a string, since ROS cannot infer the type of an empty list
            value_by_name[name] = parse_antenna_order(node.declare_and_get_parameter(name, "", description))
        elif isinstance(default, StrEnum):
            choices = [member.value for member in field_type]
            value_by_name[name] = node.declare_and_get_parameter(name, default.value, description, choices=choices)
        else:
            value_by_name[name] = node.declare_and_get_parameter(
                name, default, description, cell_class.get_field_limits(name)
            )
    return cell_class(**value_by_name)
