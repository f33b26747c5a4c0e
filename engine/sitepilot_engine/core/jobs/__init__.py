"""Job submission, worker and scheduler reports, exit detection and termination."""
