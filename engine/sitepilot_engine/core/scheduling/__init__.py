"""Site selection, task placement and work stealing."""
