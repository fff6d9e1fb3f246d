"""The base class of the nodes that `launch_support.run_query_node` runs."""

import json
from pathlib import Path
from typing import Any

from nr_positioning.core.site import Site
from nr_positioning.ros.common.node import BaseNode
from nr_positioning.site_file import dump_site


class LaunchQueryNode(BaseNode):
    """A node that reads a site file or a bag for a launch file, writes a JSON response and exits.

    A launch file cannot read those itself, because it runs without the packages from pip.
    """

    def write_response(self, site: Site, corrections_json: str = "", **fields: Any) -> None:
        """Write `fields` and the path of a site file to the file named by the parameter `answer`, and finish.

        That path is the parameter `site`. If the parameter is empty, `site` is written to a new file beside the
        response. So is any `corrections_json`, whose path is then the field `calibration_file`.
        """
        response_path = Path(self.declare_and_get_parameter("answer", "answer.json", "Path of the JSON response."))
        site_path = self.get_parameter("site").value
        if not site_path:
            site_path = response_path.with_name("site.yaml")
            site_path.write_text(dump_site(site), encoding="utf-8")
        if corrections_json:
            calibration_path = response_path.with_name("calibration.json")
            calibration_path.write_text(corrections_json, encoding="utf-8")
            fields["calibration_file"] = str(calibration_path)
        response_path.write_text(json.dumps(fields | {"site": str(site_path)}), encoding="utf-8")
        self.is_finished = True
