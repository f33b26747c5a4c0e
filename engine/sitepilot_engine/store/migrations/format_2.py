"""The migration from format 1 to format 2.

run.db                     format_2_run.sql; the result must equal ../schema.sql
staging.db                 format_2_staging.sql; the result must equal what `staging` creates
files/catalog.json         a step in `upgrade_files`. Read-only commands load it without migrating, so its decoder
                           must also accept format 1.
checkpoints/*/state.json   unchanged
"""

import tomllib
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from sitepilot_engine.catalog.snapshot import CatalogSnapshot
from sitepilot_engine.store.migrations.databases import apply_script, connect_durably

RUN_SCRIPT = Path(__file__).with_name("format_2_run.sql")
_STAGING_SCRIPT = Path(__file__).with_name("format_2_staging.sql")


def upgrade_files(run_path: Path) -> None:
    """Upgrade everything in `run_path` except `run.db`. Each step must be atomic and idempotent."""
    if (staging_path := run_path / "staging.db").exists():
        with closing(connect_durably(staging_path)) as database:
            apply_script(database, _STAGING_SCRIPT.read_text(), 2)
    _upgrade_default_transport(run_path / "files")


def _upgrade_default_transport(catalog_directory: Path) -> None:
    """Format 1 stored its default transport as "paramiko". Store "auto", unless the run's TOML files set that value."""
    explicit_sites: set[str] = set()
    for path in catalog_directory.glob("files/*/*"):
        with suppress(ValueError):  # a run does not depend on these copies, so a damaged one must not block it
            sites = tomllib.loads(path.read_text(encoding="utf-8")).get("sites", {})
            explicit_sites.update(name for name, keys in sites.items() if keys.get("transport") == "paramiko")
    snapshot = CatalogSnapshot.read(catalog_directory)
    for name, site in snapshot.plan.sites.items():
        if site.transport == "paramiko" and name not in explicit_sites:
            snapshot.plan.sites[name] = replace(site, transport="auto")
    snapshot.save(catalog_directory, [])
