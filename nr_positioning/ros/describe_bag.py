"""The describe_bag node, which reports a bag's site, corrections and input topics to replay.launch.py."""

from typing import Any

from nr_positioning.core.errors import Refusal
from nr_positioning.core.messages import set_log_setting_formatter
from nr_positioning.recordings.replay_topics import select_replay_topics
from nr_positioning.ros.common.bag_parameters import declare_bag_parameters, format_launch_argument
from nr_positioning.ros.common.node import run_node
from nr_positioning.ros.common.query_node import LaunchQueryNode


class DescribeBagNode(LaunchQueryNode):
    """Responds with the bag's `path` and two maps from an input's role, such as "odom", to its topic in the bag.

    The player can publish the topics in `played` as they are. The bag_poses node must compute those in `derived`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__("describe_bag", **options)
        try:
            bag, site, selection = declare_bag_parameters(self)
            played_topics, derived_topics = select_replay_topics(bag, site, selection)
        except Refusal as error:
            raise Refusal(error.message.format_text(format_launch_argument)) from None
        self.write_response(
            site, bag.read_initial_corrections(), path=str(bag.path), played=played_topics, derived=derived_topics
        )


def main() -> None:
    """Run the describe_bag node."""
    set_log_setting_formatter(format_launch_argument)
    run_node(DescribeBagNode)
