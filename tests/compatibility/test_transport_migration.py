import pytest

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.store.run_directory import RunDirectory
from tests.compatibility.samples import SAMPLES_DIRECTORY, unpack_sample


@pytest.mark.parametrize(("site_line", "expected_transport"), [("", "auto"), ('transport = "paramiko"', "paramiko")])
def test_migration_replaces_only_the_default_transport(tmp_path, site_line, expected_transport):
    unpack_sample(SAMPLES_DIRECTORY / "format-1", tmp_path / "sample")
    run = RunDirectory(tmp_path / "sample/run")
    (run.catalog_directory / "files/1").mkdir(parents=True, exist_ok=True)
    (run.catalog_directory / "files/1/2-sites.toml").write_text(f"[sites.here]\n{site_line}\n")
    with run.acquire_lock():
        assert Catalog.open(run.catalog_directory).plan.sites["here"].transport == expected_transport
