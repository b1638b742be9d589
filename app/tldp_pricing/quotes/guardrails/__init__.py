"""Applies the detectors of `monitoring` to a locked market: raises alarms, excludes data and changes prices."""
