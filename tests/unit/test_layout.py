"""tests/unit mirrors the source tree, so that a module's tests can be found from its path.

tests/unit/sdk stands for sdk/perdure, without the leading underscores, and the other folders for those of
server/perdure_server. A file is named test_NAME.py or test_NAME_ASPECT.py, where NAME is a module or a package
in the matching folder, or is that folder's own name.
"""

from pathlib import Path

from lib.environment import ROOT

UNIT = Path(__file__).parent


def names_under(source, *prefix):
    """Return the path of each module and package under `source`, as a tuple of names."""
    modules = (path.relative_to(source).with_suffix("") for path in source.rglob("*.py"))
    paths = (module.parent if module.name == "__init__" else module for module in modules)
    return {(*prefix, *(part.lstrip("_") for part in path.parts)) for path in paths}


def test_every_file_is_named_after_a_module_or_a_package():
    sources = names_under(ROOT / "server" / "perdure_server") | names_under(ROOT / "sdk" / "perdure", "sdk")

    def has_a_source(test):
        folder, words = test.parent.parts, test.stem.split("_")[1:]
        names = ("_".join(words[:count]) for count in range(1, len(words) + 1))
        return any(
            (*folder, name) in sources or (folder in sources and folder[-1:] == (name,)) for name in names
        )

    tests = [path.relative_to(UNIT) for path in UNIT.rglob("test_*.py") if path != Path(__file__)]
    assert tests
    assert [str(test) for test in tests if not has_a_source(test)] == []
