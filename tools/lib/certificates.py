"""TLS for a server under test, from an authority that is made on the spot."""

from pathlib import Path

import trustme


def write_certificates(folder: Path, *hosts: str) -> tuple[Path, Path]:
    """Return the authority's file, and the server's, which holds its key too."""
    authority_file, server_file = folder / "authority.pem", folder / "server.pem"

    authority = trustme.CA()
    authority.cert_pem.write_to_path(str(authority_file))
    authority.issue_cert(*hosts).private_key_and_cert_chain_pem.write_to_path(str(server_file))
    return authority_file, server_file
