"""Runs the command line on a real pseudo-terminal, and works out what a screen would show of its output."""

import os
import pty
import re
import select
import subprocess
import sys
import termios
from contextlib import suppress

from lib.processes import PERDURE, wait_until

# This program makes the pseudo-terminal its controlling terminal, since Ctrl-C would not reach it otherwise.
_TAKE_TERMINAL = """
import os, sys
os.login_tty(os.dup(0))
os.dup2(int(sys.argv[1]), 1)
os.execv(sys.argv[2], sys.argv[2:])
"""
_PIECE = re.compile(r"\x1b\[([0-9;?]*)([A-Za-z])|([^\x1b])", re.DOTALL)
_SETTINGS = ("PERDURE_", "COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR", "TTY_")


class Terminal:
    def __init__(self, *words, rows=24, columns=100, env=None, stdout=None):
        self.rows, self.columns = rows, columns
        self._bytes = b""
        self._ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (rows, columns))

        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)}
        output = stdout.fileno() if stdout else theirs
        self._child = subprocess.Popen(
            [sys.executable, "-c", _TAKE_TERMINAL, str(output), *PERDURE, *map(str, words)],
            stdin=theirs,
            pass_fds=[output],
            env=inherited | {"TERM": "xterm-256color"} | (env or {}),
        )
        os.close(theirs)

    @property
    def raw(self):
        # Linux ends a terminal's output with an error, and macOS with an empty read.
        with suppress(OSError):
            while select.select([self._ours], [], [], 0)[0] and (data := os.read(self._ours, 65536)):
                self._bytes += data
        return self._bytes.decode(errors="replace")

    @property
    def lines(self):
        """Return the lines that were shown and not erased, including the lines that have scrolled off the screen."""
        lines, row, column = [""], 0, 0
        for argument, command, character in _PIECE.findall(self.raw):
            if character == "\r":
                column = 0
            elif character == "\n" or (character and column == self.columns):
                row, column = row + 1, 0
                lines += [""] * (row + 1 - len(lines))

            if character and character not in "\r\n":
                lines[row] = lines[row][:column].ljust(column) + character + lines[row][column + 1 :]
                column += 1
            elif command == "A":
                row = max(row - int(argument or 1), len(lines) - self.rows, 0)
            elif command == "K":
                lines[row] = ""
        return "\n".join(line.rstrip() for line in lines).rstrip().split("\n")

    def wait_for(self, text):
        wait_until(lambda: any(text in line for line in self.lines), f"{text!r} on the screen")

    def type(self, text):
        os.write(self._ours, text.encode())

    def wait(self):
        wait_until(lambda: self.raw is not None and self._child.poll() is not None, "the command to end")
        return self._child.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._child.kill()
        self._child.wait()
        os.close(self._ours)
