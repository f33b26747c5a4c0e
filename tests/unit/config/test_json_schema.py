import re
from pathlib import Path

from sitepilot_engine.config.json_schema import build_json_schema


def test_manual_documents_every_schema_key():
    manual = (Path(__file__).parents[3] / "docs/configuration.md").read_text()
    keys = {key for table in build_json_schema()["$defs"].values() for key in table["properties"]}
    assert {"from", "retries", "slots", "command"} <= keys
    assert [key for key in keys if not re.search(rf"`\[*{key}\b", manual)] == []


def test_group_accepts_every_policy_key_except_run_level_keys():
    definitions = build_json_schema()["$defs"]
    policy_keys, group_keys = (definitions[name]["properties"].keys() for name in ("PolicyKeys", "GroupKeys"))
    assert policy_keys - group_keys == {"notify", "give_up_after"}
