"""Read-only diagnoses and estimates, derived from the state."""
