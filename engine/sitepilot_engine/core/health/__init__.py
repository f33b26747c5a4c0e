"""Failure attribution: detectors, the circuit breaker, stragglers and restart loops."""
