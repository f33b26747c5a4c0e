"""The adapter for Grid Engine and its descendants."""
