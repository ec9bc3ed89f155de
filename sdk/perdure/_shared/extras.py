"""Builds the command that installs a missing optional dependency, or extra.

Perdure is on no package registry, so a command that gave only its name could install a stranger's package. The
command names the source that this copy was installed from, or else the extra's own requirements.
"""

import json
import re
import shlex
import sys
from importlib.metadata import Distribution, PackageNotFoundError, distribution
from pathlib import Path
from urllib.parse import SplitResult, unquote, urlsplit


def missing_extra(extra: str, needed_by: str) -> str:
    """Return an error message that ends with the command which adds `extra` to this copy of Perdure."""
    problem = f"{needed_by} needs the {extra} extra"
    try:
        installed = distribution("perdure")
    except PackageNotFoundError:
        return f"{problem}, whose requirements are in Perdure's pyproject.toml"

    wanted = _from_the_same_source(installed, extra) or _requirements_of(installed, extra)
    return f"{problem}: {shlex.join([*_installer(installed), *wanted])}"


def _installer(installed: Distribution) -> list[str]:
    # The pip on the PATH may belong to another environment, and the environments that uv makes have no pip.
    if (installed.read_text("INSTALLER") or "").strip() == "uv":
        return ["uv", "pip", "install", "--python", sys.executable]
    return [sys.executable, "-m", "pip", "install"]


def _from_the_same_source(installed: Distribution, extra: str) -> list[str] | None:
    try:
        origin = json.loads(installed.read_text("direct_url.json") or "")
        url = origin["url"]
        parts = urlsplit(url)
    except (ValueError, KeyError, TypeError):
        return None

    path = Path(unquote(parts.path))
    if _may_hold_credentials(parts) or (parts.scheme == "file" and not path.exists()):
        return None

    subdirectory = origin.get("subdirectory", "")
    if origin.get("dir_info", {}).get("editable"):
        return ["--editable", f"{path / subdirectory}[{extra}]"]

    if checkout := origin.get("vcs_info"):
        # Name the commit and not the branch, so that adding an extra upgrades nothing.
        url = f"{checkout['vcs']}+{url}@{checkout['commit_id']}"
    if subdirectory:
        url += f"#subdirectory={subdirectory}"
    return [f"perdure[{extra}] @ {url}"]


def _may_hold_credentials(url: SplitResult) -> bool:
    """Return whether the URL may contain credentials. Such a URL can't be shown, and would fail without them."""
    user = url.netloc.rpartition("@")[0]
    return user not in ("", "git") or bool(url.query or url.fragment)


def _requirements_of(installed: Distribution, extra: str) -> list[str]:
    of_the_extra = re.compile(rf"(.+?)\s*(?:;|\band) extra == ['\"]{re.escape(extra)}['\"]")
    return [found[1] for line in installed.requires or () if (found := of_the_extra.fullmatch(line))]
