import pytest

TOLERANCE = 3e-4
"""Frame vectors are float16, and CPUs differ in how they round."""


def approximate_floats(value):
    """Return a copy of the JSON `value` whose floats compare equal within `TOLERANCE`."""
    if isinstance(value, dict):
        return {key: approximate_floats(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(approximate_floats, value))
    return pytest.approx(value, abs=TOLERANCE) if isinstance(value, float) else value
