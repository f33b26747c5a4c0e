"""Function tasks: how a Python call is sent to a site, and how its result comes back."""
