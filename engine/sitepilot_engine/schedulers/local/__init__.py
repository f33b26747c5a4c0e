"""The adapter for hosts without a batch scheduler."""
