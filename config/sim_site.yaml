# The simulator's default site, which is also a template for a site file. docs/site-file.md describes the keys.
gnbs:
  gnb:
    height_m: 2.5
    # The simulated RF chains have equal phases. Most real ones do not: delete this line, and train a site model.
    calibrated: true
    # The simulated pose is exact. For a measured pose, delete both standard deviations or state your own.
    pose_in_map: {x_m: 2.0, y_m: 1.0, yaw_deg: 28.6478897565, position_std_m: 0, yaw_std_deg: 0}
robot:
  antenna_height_m: 0.6
