"""A loopback proxy whose connections a test can cut."""

import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, target):
        host, _, port = target.rpartition(":")
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.refusing = False
        self.dropping_replies = False
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Break every connection that is open."""
        sockets, self._sockets = self._sockets, []
        for each in sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.refusing = True
        self._sockets.append(self._listener)
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                if self.refusing:
                    near.close()
                    continue

                far = socket.create_connection(self._target)
                self._sockets += [near, far]
                threading.Thread(target=self._pump, args=(near, far, False), daemon=True).start()
                threading.Thread(target=self._pump, args=(far, near, True), daemon=True).start()

    def _pump(self, source, sink, carries_replies):
        with suppress(OSError):
            while data := source.recv(65536):
                if not (carries_replies and self.dropping_replies):
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
