"""The `tldp` CLI with faults that a test enables by creating marker files in the working directory.

The training worker process imports this module too, so the patches also apply there.
"""

import os
import signal
import time
from pathlib import Path

import numpy as np

from tldp_core.policies.guided import GuidedPolicy
from tldp_pricing.cli.main import main

original_time = time.time
original_add_observations = GuidedPolicy.add_observations
original_refit = GuidedPolicy.refit


def get_shifted_time():
    """Return the system time plus the offset, in seconds, of each marker file named `clock=OFFSET`."""
    return original_time() + sum(float(path.name.partition("=")[2]) for path in Path().glob("clock=*"))


def add_observations_with_faults(self, observations):
    original_add_observations(self, observations)
    if Path("update-raises").exists():
        raise ArithmeticError(f"partial update with {observations.covariates}")


def refit_with_faults(self, sources, recent_observations, open_observations=None):
    if Path("refit-raises").exists():
        raise ArithmeticError(f"singular at {recent_observations.covariates}")
    if Path("refit-crashes").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    while Path("refit-hangs").exists():
        Path("refit-started").touch()
        time.sleep(0.05)
    original_refit(self, sources, recent_observations, open_observations)
    if Path("refit-returns-nan").exists():
        for member in self._estimator.members:
            member.model.coefficients[...] = np.nan


time.time = get_shifted_time
GuidedPolicy.add_observations = add_observations_with_faults
GuidedPolicy.refit = refit_with_faults

if __name__ == "__main__":
    main()
