"""Results that are computed from the store: the current status, explanations, failure groups and time series."""
