"""The program of a supervised worker. Its arguments are its number, and then the supervisor's own command line."""

import socket
import sys

from perdure_server import cli
from perdure_server.cli.supervision import link


def main(connection: socket.socket) -> None:
    link.current = link.SupervisorLink(connection, int(sys.argv.pop(0)))
    cli.main()
