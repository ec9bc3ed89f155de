"""Makes TLS certificates for a server under test, signed by a new throwaway certificate authority."""

from pathlib import Path

import trustme


def write_certificates(folder: Path, *hosts: str) -> tuple[Path, Path]:
    """Write two PEM files and return their paths: the authority's certificate, and the server's certificate with its
    private key.
    """
    authority_file, server_file = folder / "authority.pem", folder / "server.pem"

    authority = trustme.CA()
    authority.cert_pem.write_to_path(str(authority_file))
    authority.issue_cert(*hosts).private_key_and_cert_chain_pem.write_to_path(str(server_file))
    return authority_file, server_file
