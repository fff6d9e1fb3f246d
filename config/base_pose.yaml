# All parameters with their default values. docs/ros-reference.md describes them.
/**/base_pose:
  ros__parameters:
    site: ""
    ue_id: ""
    drive_filter: false
    map_to_odom: false
    transform_tolerance_s: 0.3
