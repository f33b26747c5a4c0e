"""The adapter for IBM Spectrum LSF."""
