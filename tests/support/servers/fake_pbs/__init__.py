"""A fake OpenPBS that executes jobs. tests/contract/schedulers/test_pbs_server.py compares it with the recordings."""
