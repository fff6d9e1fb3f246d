# The tracker's heartbeat, which says whether a robot may drive on its pose. Treat its absence as LOST.

# The robot has not been localized yet. No pose is published.
string SEARCHING="searching"
# The protection level is under the alert limit, and a recent fix supports the pose.
string LOCALIZED="localized"
# The pose is published, but one of those conditions is not met.
string DEGRADED="degraded"
# The pose has diverged, the fixes contradict it, or an input has failed. No pose is published.
string LOST="lost"

# The time of publication, and the frame of the pose.
std_msgs/Header header

# One of the constants above, as on nr_state.
string state
# Why the state is not LOCALIZED, as in the diagnostics. Otherwise empty.
string reason

# The radius around the pose that the position error exceeds with a probability of at most integrity_risk.
# It is infinite while no pose is published.
float64 protection_level_m
float64 integrity_risk
float64 alert_limit_m

# The time since the stamp of the last fix that the tracker accepted. It is infinite before the first.
float64 last_fix_age_s
# The sources that the pose does not use because they are faulty. A gNB that has reported a fault is listed by its
# name. A source that the others contradict is listed as odometry, clock, NAME/direct_path or NAME/multipath_map.
string[] excluded_sources
