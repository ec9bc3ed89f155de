"""nginx on loopback in front of real servers, for the tools and the tests."""

import re
import shutil
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lib.certificates import write_certificates
from lib.processes import Process, Server, free_port, wait_until

_MANUAL = Path(__file__).parents[2] / "docs" / "operate" / "operations.md"


def nginx_program() -> str | None:
    """Return nginx's path, or None. Debian puts nginx in /usr/sbin, which is not on an ordinary user's PATH."""
    return shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")


class Nginx(Process):
    """A running nginx, made by `documented_nginx` or `default_nginx`. `output` is its error log."""

    address: str
    """The address for gRPC."""
    url: str | None = None
    """The dashboard's URL."""
    authority: Path | None = None
    """The certificate of the authority that callers must trust, or None without TLS."""

    def __init__(self, folder: Path, sites: str, directives: str = "") -> None:
        self._folder = folder
        self.configure(directives)
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        temporary_paths = " ".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
        configuration = folder / "nginx.conf"
        configuration.write_text(
            f"daemon off; pid {folder}/nginx.pid; error_log stderr notice; events {{}}\n"
            f"http {{ access_log {folder}/access.log; {temporary_paths}\n{sites}\n}}\n"
        )
        super().__init__(nginx_program(), "-e", "stderr", "-c", configuration)

    def configure(self, directives: str) -> None:
        """Replace the directives of a `default_nginx`. They apply after its next reload or start."""
        (self._folder / "directives.conf").write_text(directives)

    def count_answers(self, http_status: int) -> int:
        return (self._folder / "access.log").read_text().count(f'HTTP/2.0" {http_status} ')

    def count_calls(self, method: str) -> int:
        """How many calls or streams of this method have ended."""
        return (self._folder / "access.log").read_text().count(f"/{method} HTTP/2.0")

    def start(self) -> None:
        super().start()
        self.wait_for_output("start worker process ")

    def reload(self) -> None:
        """Replace nginx's worker process, as `nginx -s reload` does.

        The old process sends GOAWAY on each connection.
        """
        before = self.output.count("gracefully shutting down")
        self.send(signal.SIGHUP)
        wait_until(lambda: self.output.count("gracefully shutting down") > before, "nginx to reload")


@contextmanager
def _folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="perdure-nginx-") as name:
        # When root starts nginx, its worker process runs as another user.
        Path(name).chmod(0o755)
        yield Path(name)


@contextmanager
def documented_nginx(servers: Sequence[Server]) -> Iterator[Nginx]:
    """nginx with the configuration in docs/operate/operations.md. Only its addresses and file names are replaced."""
    [sites] = re.findall(r"```nginx\n(.*?)```", _MANUAL.read_text(), re.DOTALL)
    grpc_address, http_address = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"

    def upstream(addresses: list[str]) -> str:
        """Return a replacement for `re.sub`: a `server` line for each address, with the manual's options."""
        return "".join(rf"server {address}\g<options>; " for address in addresses)

    with _folder() as folder:
        authority, certificate = write_certificates(folder, "127.0.0.1", "localhost")
        replacements = {
            r"(server \S+:7420(?P<options>[^;]*);\s*)+": upstream([server.address for server in servers]),
            r"(server \S+:7421(?P<options>[^;]*);\s*)+": upstream(
                [str(server.url).partition("//")[2] for server in servers]
            ),
            r"listen 7420\b": f"listen {grpc_address}",
            r"listen 443\b": f"listen {http_address}",
            r"/etc/perdure/\w+\.pem": str(certificate),
        }
        for pattern, replacement in replacements.items():
            sites, count = re.subn(pattern, replacement, sites)
            if not count:
                raise ValueError(f"nothing in the nginx configuration of {_MANUAL} matches {pattern}")

        with Nginx(folder, sites) as nginx:
            nginx.address, nginx.url, nginx.authority = grpc_address, f"https://{http_address}", authority
            yield nginx


@contextmanager
def default_nginx(target: str, directives: str = "") -> Iterator[Nginx]:
    """nginx without TLS, and with no setting but `grpc_pass` and the given directives."""
    address = f"127.0.0.1:{free_port()}"
    passing = f"location / {{ grpc_pass grpc://{target}; }}"
    site = f"server {{ listen {address} http2; include directives.conf; {passing} }}"
    with _folder() as folder, Nginx(folder, site, directives) as nginx:
        nginx.address = address
        yield nginx
