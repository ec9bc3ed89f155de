"""MkDocs hooks that let the same pages work as a site and as plain files in the repository.

A link that leaves docs/ would be broken in the site. So each file or folder that such a link names becomes a page
under repository/, and the link is pointed at that page. Headings get the anchors that GitHub gives them.
"""

import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[3]
DOCS = ROOT / "docs"

# Code is matched too, so that what looks like a link inside it is passed over.
_CODE_OR_LINK = re.compile(r"```.*?```|`[^`\n]*`|(?<=\]\()(?P<path>[^\s#:)]+)(?=[#)])", re.DOTALL)
_TABLE_ROW = re.compile(r"^\|.*", re.MULTILINE)
# A folder's page lists only these, and so leaves out what a build or a run has put there.
_SOURCE_SUFFIXES = {".go", ".html", ".json", ".md", ".mjs", ".mod", ".proto", ".py", ".ts", ".yaml"}
_GENERATED_FOLDER = re.compile(r"\..*|__pycache__|node_modules|dist|.*\.blobs")
_UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add a page for everything outside docs/ that the pages link to, directly or through each other."""
    pages = {DOCS / file.src_uri: file for file in files.documentation_pages()}
    pending = list(pages)

    def link_from(page: Path, link: str) -> str:
        target = (page.parent / link if page.is_file() else page / link).resolve()
        if not (target.exists() and target.is_relative_to(ROOT)):
            return link  # MkDocs reports it.
        if not target.is_relative_to(DOCS) and target not in pages:
            pages[target] = File.generated(
                config, _uri(target), content=_as_markdown(target), inclusion=InclusionLevel.NOT_IN_NAV
            )
            files.append(pages[target])
            pending.append(target)
        return os.path.relpath(_uri(target), os.path.dirname(_uri(page)) or ".")

    while pending:
        page = pending.pop()
        file = pages[page]
        file.content_string = _replace_links(file.content_string, page, link_from)
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Read the page as GitHub does: number a repeated heading's anchor, and unescape the bars in a table's code."""
    uses: Counter[str] = Counter()

    def slugify(heading: str, separator: str) -> str:
        slug = re.sub(r"[^\w -]", "", heading).lower().replace(" ", separator)
        uses[slug] += 1
        return slug if uses[slug] == 1 else f"{slug}-{uses[slug] - 1}"

    config.mdx_configs["toc"]["slugify"] = slugify
    return _TABLE_ROW.sub(lambda row: _unescape_bars(row[0]), markdown)


def _unescape_bars(row: str) -> str:
    return re.sub("`[^`]*`", lambda code: code[0].replace("\\|", "|"), row)


def _replace_links(text: str, page: Path, replace: Callable[[Path, str], str]) -> str:
    return _CODE_OR_LINK.sub(lambda found: replace(page, found["path"]) if found["path"] else found[0], text)


def _uri(path: Path) -> str:
    """Return where a file or folder of the repository is among the site's sources."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    return f"repository/{path.relative_to(ROOT).as_posix().removesuffix('.md')}.md"


def _is_source(path: Path) -> bool:
    return not _GENERATED_FOLDER.fullmatch(path.name) if path.is_dir() else path.suffix in _SOURCE_SUFFIXES


def _as_markdown(path: Path) -> str:
    """Return a Markdown file as it is, any other file as highlighted code, and a folder as a list of links."""
    if path.suffix == ".md":
        return path.read_text()

    if path.is_dir():
        names = sorted(each.name for each in path.iterdir() if _is_source(each))
        body = "\n".join(f"- [`{name}`]({name})" for name in names)
    else:
        body = f"````{path.suffix.removeprefix('.')}\n{path.read_text().rstrip()}\n````"
    return f"{_UNSEARCHED}# `{path.relative_to(ROOT)}`\n\n{body}\n"
