"""Attempt control, the retry policy and job sizing."""
