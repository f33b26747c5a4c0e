"""Site checks (`sitepilot check`) and scheduler discovery (`sitepilot init`)."""
