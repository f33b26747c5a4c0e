"""Creates the transport that a site's `host` and `transport` keys select."""

from sitepilot_engine.model.plan import Site
from sitepilot_engine.transport.interface import Transport
from sitepilot_engine.transport.subprocess_channel import LocalTransport
lazy from sitepilot_engine.transport.ssh.automatic import AutomaticTransport
lazy from sitepilot_engine.transport.ssh.openssh import OpenSshTransport
lazy from sitepilot_engine.transport.ssh.paramiko_client.transport import ParamikoTransport


def create_transport(site: Site) -> Transport:
    if not site.host:
        return LocalTransport()
    if site.transport == "openssh":
        return OpenSshTransport(site.host, site.ssh_config)
    if site.transport == "paramiko":
        return ParamikoTransport(site.host, site.ssh_config)
    return AutomaticTransport(site.host, site.ssh_config)
