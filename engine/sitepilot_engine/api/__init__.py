"""The engine's public interface. The console imports only this package, `model`, `errors` and `formatting`.

`runs` creates and opens runs, and returns a `RunHandle` for all queries and actions. `launch` starts an engine.
`sites` and `dry_run` need no run.
"""
