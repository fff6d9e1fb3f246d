# All that the tracker uses of one CSI snapshot: a fix, its multipath data and its error budget.
# It is not published while the calibration monitor reports a fault.

uint8 RANGE_NONE=0
uint8 RANGE_TOA=1
uint8 RANGE_MULTIPATH=2

# The calibration is confirmed so well that a later correction is observable as a step in the angle.
uint8 CALIBRATION_PRECISE=0
# Fixes can verify a pose.
uint8 CALIBRATION_CONFIRMED=1
# As after a start. A pose that depends on the calibration is valid only while fixes arrive.
uint8 CALIBRATION_UNCONFIRMED=2
# No pose may depend on this calibration alone.
uint8 CALIBRATION_SUSPECT=3

Fix fix

# The direct path's direction cosine along the array's z axis, and its standard deviation from noise and multipath,
# which is infinite if the array has one row.
float64 direction_cosine_v
float64 direction_cosine_v_std
# Three values for each reflection: its excess path length over the first path in metres, its direction cosine along
# the array's y axis, and its strength from 0 to 1.
float32[] reflections
# The time for which the phases of the reflections have not changed, and the distance that the UE can move at this site
# without changing them. That distance is zero if this snapshot was not tested.
float64 coherent_duration_s
float64 max_coherent_distance_m

# One of the RANGE constants: whether the range is from the time of arrival, or from the elevation and the reflections.
uint8 range_origin

# The standard deviations below are those of independent errors, whose variances add up to the fix's.
# From noise and multipath: of the direction cosine along the array's y axis, sin(angle_rad), and of the slant range.
float64 noise_u_std
float64 noise_range_std_m
# How those two errors and that of direction_cosine_v are correlated between fixes, as the site model's training fitted
# it: the 15 values of FixErrorModel in nr_positioning/core/error_model.py. Empty without a fit.
float64[] error_model
# From the frame in which the site model was trained.
float64 frame_rotation_std_rad
float64 frame_range_std_m
# From what the calibration monitor has not resolved.
float64 calibration_rotation_std_rad
float64 calibration_range_std_m

# The part of calibration_rotation_std_rad that the monitor may correct without raising an alarm.
float64 correctable_rotation_std_rad
# One of the CALIBRATION constants.
uint8 calibration_confidence
