"""Calibration integrity monitoring: detect and correct changes of a gNB's array from the CSI alone.

Start at `monitor.py`, which every snapshot passes. With a site model, `update_schedule.py` selects about five
snapshots per second and UE for `online_calibrator.py`. Each of those is one *update*, which runs these modules:

1. `motion_detector.py` weights the update by how far its multipath has decorrelated, and detects steps.
2. `change_likelihood.py` and `manifold_residuals.py` give the likelihood of each type and size of change.
3. `change_filter_bank.py` accumulates it, in one `histogram_filter.py` and `change_distribution.py` for each type.
4. `phase_residuals.py` and `chain_errors.py` detect errors of single RF chains.
5. `state_machine.py` decides whether fixes are valid.
6. During an alarm, `recalibration.py` searches for a `correction.py` over a window of updates.

`confidence.py` and `delay_ambiguity.py` describe the uncertainty that remains.
`tone_list_context.py` holds what depends on the tone list. The state and the correction belong to the gNB.

Terms in this package:

- u and v are a path's direction cosines along the array's y and z axes.
- The *size* of a change is its signed value, in the unit that its `ChangeType` gives.
- A *step* is a sudden change, and a *drift* is a gradual one. A name that ends in `_steps` counts grid spacings.
- An *informative* update is one from a moving UE, whose multipath differs from that of the previous updates.
- A *reversed* array has its antennas in mirrored order, gives conjugated CSI, or faces backwards.
"""
