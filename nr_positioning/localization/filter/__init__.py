"""The online estimator of the robot's pose. Its modules follow, from the outermost to the innermost.

- `tracker` aligns fixes with odometry in time, and limits their rate. `gnb_slots` limits the number of gNBs.
- `localizer` owns the localization state, which `state_machine` defines.
- `localization_monitor` estimates the probability that the pose is wrong. `protection_level` bounds its error.
- `gaussian_sum_filter` estimates the pose, by the steps in `initialization`, `prediction`, `update`, `observability`,
  `mode_transitions` and `reduction`. `gaussian_mixture` documents the state vector, and `parameters` holds the tuning.
"""
