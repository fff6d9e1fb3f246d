"""The tuning of the Gaussian sum filter and of the localization monitor."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GaussianSumParameters:
    """The parameters of the Gaussian sum filter, grouped by the step that uses them."""

    # --- Initialization
    # The nearest ground range on the first bearing. Assumed.
    min_ground_range_m: float = 1.0
    # The farthest. Assumed.
    max_ground_range_m: float = 80.0
    # The number of ranges in that interval, in geometric progression. Assumed.
    range_count: int = 22
    # The same with a multipath map, whose likelihood has finer detail. Assumed.
    range_count_with_map: int = 60
    # With a multipath map, ranges may lie outside those of the training run by this factor. Assumed.
    map_range_margin: float = 2.0
    # A component's standard deviation along the bearing, relative to the spacing of the ranges. Assumed.
    radial_std_ratio: float = 0.6
    # Its angular standard deviation across the bearing, before the first update. Assumed.
    tangential_std_rad: float = 0.3
    # The number of components that survive the first update, for each fault mode present. Assumed.
    max_position_count: int = 24
    # The number of headings at each of those positions. Assumed.
    heading_count: int = 12
    # A component's heading standard deviation, relative to the spacing of the headings. Assumed.
    heading_std_ratio: float = 0.55
    # The prior probability of no fault, without a site model. Derived: one minus the next two.
    nominal_prior: float = 0.65
    # That of a mirrored array. Assumed: so high that only a turn of the robot excludes it.
    mirrored_array_prior: float = 0.25
    # That of a wrong delay offset. Assumed.
    delay_bias_prior: float = 0.1

    # --- Corrections by the calibration monitor
    # Changes of `ErrorBudget.correctable_rotation_std_rad` below this are ignored. Assumed.
    min_correction_std_rad: float = 1e-3
    # A decrease by more than this factor between two fixes is a step, which the pose must be able to follow. Assumed.
    correction_std_ratio: float = 2.0
    # The odds that the pose had followed the AoA error which that step corrects. Assumed: even.
    rotated_pose_odds: float = 1.0

    # --- Update with the direct path
    # The array's bias gets states once this distance more has been driven outside a site model's coverage than inside.
    # Assumed: over a shorter distance the multipath errors of the fixes exceed that bias.
    array_mode_distance_m: float = 4.0
    # The prior probability that a fix is an outlier, if the previous one was not. Assumed.
    min_outlier_prior: float = 0.02
    # The fraction of the previous fix's outlier probability that is added to that prior. Assumed.
    outlier_persistence: float = 0.6
    # A fix whose posterior outlier probability exceeds this counts as rejected. Assumed.
    outlier_threshold: float = 0.95
    # The exponent of the likelihood in the weights, since errors also recur at each visit to a position.
    # Assumed: in simulation, twice this value gives misleading poses when the odometry's scale is far wrong.
    tempering_exponent: float = 0.35
    # The distance since the gNB's previous fix below which that exponent decreases in proportion. Assumed.
    tempering_distance_m: float = 0.02
    # A position further behind the array cannot explain a fix, although it has the same AoA and range. Assumed.
    max_distance_behind_array_m: float = 1.0

    # --- Update with the multipath map
    # The distance after which the reflections count as an independent measurement. Assumed.
    reflection_decorrelation_distance_m: float = 0.35
    # The standard deviation of u at which the confidence in a line of sight is halved. Assumed.
    los_u_std: float = 0.03
    # The relative weight of the reflections without a line of sight. Assumed.
    nlos_reflection_weight: float = 0.3
    # The most log-likelihood that one independent measurement can give a component over the mixture's mean. Assumed: a
    # false peak of the map follows the robot for a few metres, and must not displace a verified pose in that distance.
    max_map_advantage: float = 0.4
    # The finest detail of the multipath map that is used. Assumed.
    map_resolution_m: float = 0.1
    # The number of points at which the map is evaluated for each component. Assumed.
    map_sample_count: int = 48
    # The fraction of the sampled change of covariance that is applied. Assumed.
    map_covariance_gain: float = 0.8

    # --- Mode transitions. Each probability is for one interval, relative to that of keeping the mode.
    # The interval, as metres travelled plus radians turned. Assumed.
    transition_interval: float = 1.0
    # Only this many of the heaviest components branch. Assumed.
    max_parent_count: int = 40
    # Only components above this weight branch. Assumed.
    min_parent_weight: float = 1e-3
    # The odometry noise decreases by one level. Assumed.
    noise_decrease_probability: float = 0.02
    # It increases by one level. Assumed.
    noise_increase_probability: float = 0.002
    # The delay offset becomes wrong, or correct again. Assumed.
    delay_transition_probability: float = 2e-4
    # With one gNB, the size of that change relative to the prior standard deviation of the offset. Assumed.
    delay_drift_fraction: float = 0.1

    # --- Reduction
    # Lighter components are removed after each update. Assumed.
    min_component_weight: float = 1e-6
    # Only this many of the heaviest components are merged, and the rest is removed. Assumed: limits the CPU load.
    max_component_count: int = 600
    # The Mahalanobis distance between poses below which components are merged. Assumed.
    merge_distance: float = 1.0


@dataclass(frozen=True)
class LocalizationParameters:
    """The parameters of the localization monitor, and the thresholds of the localization state."""

    # --- Hidden Markov model
    # The mean duration of an NLOS burst. Assumed.
    mean_nlos_burst_duration_s: float = 2.3
    # The longest distance over which an NLOS burst follows the robot. Assumed.
    max_nlos_burst_distance_m: float = 8.0
    # The probability that an NLOS burst starts when a fix contradicts a verified pose. Assumed.
    nlos_onset_probability: float = 0.015
    # The probability that the verified pose is wrong instead. Assumed: 30 times lower.
    verified_error_probability: float = 0.0005
    # The probability that a pose which is not yet verified is wrong, when relocalization starts. Assumed.
    unverified_error_probability: float = 0.15
    # The probability for each fix that a wrong pose becomes correct, which prevents saturation at 1. Assumed.
    recovery_probability: float = 1e-6
    # The likelihood ratio of NLOS or a wrong pose to a correct pose, for a rejected fix. Assumed.
    outlier_likelihood_ratio: float = 3.0
    # The same for an accepted fix, while there is no relocalization filter to compare with. Assumed.
    inlier_likelihood_ratio: float = 0.2

    # --- Relocalization filter
    # Distance with fixes that it rejects counts this many times against distance with fixes that it accepts. Assumed.
    outlier_distance_penalty: float = 3.0
    # It is dropped when NLOS and a wrong pose together are less probable than this. Assumed.
    min_mismatch_probability: float = 1e-4
    # It is redundant within this Mahalanobis distance of the primary filter's pose. Assumed.
    redundancy_distance: float = 2.0

    # --- Localization state
    # The robot is lost above this mislocalization probability. Assumed.
    lost_threshold: float = 0.7
    # It can become localized below this one. Assumed: lower, for hysteresis.
    localized_threshold: float = 0.1
    # A filter has converged below this `PoseWithCovariance2D.normalized_std`. Derived: from its definition.
    converged_normalized_std: float = 1.0
    # It has diverged from this one on. Assumed: higher, for hysteresis.
    diverged_normalized_std: float = 2.0
    # It has converged only below this probability of a mirrored array. Assumed.
    converged_mirror_probability: float = 0.01
    # It has diverged from this one on. Assumed: higher, for hysteresis.
    diverged_mirror_probability: float = 0.1
    # An initial pose expires after this distance without a fix that can verify it. Assumed.
    max_unverified_distance_m: float = 15.0


FILTER_PARAMETERS = GaussianSumParameters()
LOCALIZATION_PARAMETERS = LocalizationParameters()
