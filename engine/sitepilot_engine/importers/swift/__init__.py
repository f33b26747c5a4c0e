"""Converts Swift's sites.xml, tc.data and swift.properties to TOML, without contacting any host."""
