"""A Griffe extension that makes the Python reference show the SDK as a user calls it.

Griffe reads the source without running it. Left alone, it would show a client's method as the generator that
`@operation` wraps, `workflow` as a variable, `app.handler` as a property, and most options as `**options`.
"""

import copy
import re
from collections.abc import Iterator
from typing import Any

from griffe import (
    Alias,
    Attribute,
    Class,
    Docstring,
    Expr,
    ExprName,
    ExprSubscript,
    ExprTuple,
    Extension,
    Function,
    Module,
    Object,
    Parameter,
    ParameterKind,
    Parameters,
)

# A user gets an instance of any other class from Perdure, so its constructor is left out. A dataclass keeps its
# constructor, which shows its fields.
_CONSTRUCTED = {
    *("App", "AsyncClient", "Blob", "Client", "Environment"),
    *("Failure", "Pipeline", "Stage", "Worker", "embedded"),
}


class AsCalled(Extension):
    def on_package(self, *, pkg: Module, **kwargs: Any) -> None:
        pkg.set_member("workflow", Alias("workflow", pkg["_workflow.api._Workflow"]))
        public = {
            name: module[name]
            for module in (pkg, pkg["testing"], pkg["agents"])
            for name in map(str, module.exports or ())
        }
        public_paths = {each.canonical_path for each in public.values()}

        classes = [each for each in _walk(pkg) if isinstance(each, Class)]
        # Each pass reads from other classes what the next one changes, so they can't be merged.
        for cls in classes:
            _inherit(cls, public_paths)
        for decorator in "handler", "workflow":
            _show_as_decorator(pkg["App"].final_target, decorator)
        for function in _walk(pkg):
            if isinstance(function, Function):
                _unwrap_operation(function)
                _spell_out_options(function, pkg)
        for cls in classes:
            _show_fields(cls)
        for cls in classes:
            cls.bases = [base for base in cls.bases if _is_worth_naming(base, pkg, public_paths)]
        for each in _walk(pkg):
            _link_names(each, public)


def _walk(parent: Object) -> Iterator[Object]:
    """Yield all that is defined under `parent`, except the generated stubs."""
    for member in list(parent.members.values()):
        if isinstance(member, Object) and member.path != "perdure.v1":
            yield member
            yield from _walk(member)


def _inherit(cls: Class, public_paths: set[str]) -> None:
    """Copy in the members of private bases, which have no entry of their own."""
    for base in cls.mro():
        if base.path in public_paths:
            break
        for name, member in base.members.items():
            if name not in cls.members and isinstance(member, Function | Attribute):
                inherited = copy.copy(member)
                inherited.labels, inherited.aliases = set(member.labels), {}
                inherited.docstring = member.docstring and Docstring(member.docstring.value, parent=inherited)
                cls.set_member(name, inherited)


def _show_as_decorator(app: Class, name: str) -> None:
    """Replace a property that returns a decorator with that decorator's last overload, which takes the options."""
    decorator = app.modules_collection[app[name].annotation.canonical_path]
    with_options = decorator["__call__"].overloads[-1]
    function = Function(name, parameters=with_options.parameters, lineno=app[name].lineno)
    function.docstring = Docstring(decorator.docstring.value, parent=function)
    app.set_member(name, function)


def _unwrap_operation(function: Function) -> None:
    """Give an `@operation` the result of its generator, and mark it async if its class has the async driver."""
    if not any(each.callable_path.endswith(".operation") for each in function.decorators):
        return
    assert isinstance(function.returns, ExprSubscript) and isinstance(function.parent, Class)
    function.returns = function.returns.slice
    if any(base.name == "AsyncDriver" for base in function.parent.mro()):
        function.labels.add("async")


def _spell_out_options(function: Function, package: Module) -> None:
    """Replace `**options: Unpack[Options]` with a parameter for each option. Overloads keep the short form."""
    *others, last = [*function.parameters] or [Parameter("")]
    if last.kind is ParameterKind.var_keyword and isinstance(last.annotation, ExprSubscript):
        left, options = last.annotation.left, last.annotation.slice
        if str(left) == "Unpack" and isinstance(options, ExprName):
            declared = package.modules_collection[options.canonical_path]
            function.parameters = Parameters(*others, *_keywords(declared))


def _keywords(options: Class) -> list[Parameter]:
    """Return the keys of a `TypedDict` as keyword parameters."""
    keys = {name: key for cls in (*reversed(options.mro()), options) for name, key in cls.attributes.items()}
    return [
        Parameter(name, annotation=_bare(key.annotation), kind=ParameterKind.keyword_only, default="...")
        for name, key in keys.items()
    ]


def _bare(annotation: str | Expr | None) -> str | Expr | None:
    """Return the type of an `Annotated[type, ...]`."""
    if isinstance(annotation, ExprSubscript) and str(annotation.left) == "Annotated":
        assert isinstance(annotation.slice, ExprTuple)
        return annotation.slice.elements[0]
    return annotation


def _show_fields(cls: Class) -> None:
    """Show the attributes that have no docstring: in the class's signature if they fit there, or else in a list."""
    bases = {str(base) for each in (cls, *cls.mro()) for base in each.bases}
    if "TypedDict" in bases:
        cls.set_member("__init__", Function("__init__", parameters=Parameters(*_keywords(cls))))
    elif "dataclass" not in cls.labels and "NamedTuple" not in bases:
        if cls.name not in _CONSTRUCTED:
            cls.members.pop("__init__", None)
        names = [
            f"`{name}`"
            for name, member in cls.members.items()
            if isinstance(member, Attribute) and not (name.startswith("_") or member.docstring)
        ]
        if names and cls.docstring:
            cls.docstring.value += (
                f"\n\n{'Members' if 'StrEnum' in bases else 'Attributes'}: {', '.join(names)}."
            )


def _is_worth_naming(base: str | Expr, package: Module, public_paths: set[str]) -> bool:
    """Return whether a base is a public class, or a built-in one such as `ValueError`."""
    path = base if isinstance(base, str) else base.canonical_path
    if path.startswith("perdure."):
        return package.modules_collection[path].canonical_path in public_paths
    return "." not in path


def _link_names(owner: Object, public: dict[str, Alias]) -> None:
    """Turn each public class or method that a docstring names, such as `Client.start`, into a link."""

    def link(found: re.Match[str]) -> str:
        name, _, member = found[1].partition(".")
        if name not in public or name == owner.name:
            return found[0]
        if member and not (member in public[name].members and public[name][member].docstring):
            return found[0]
        return f"[{found[0]}][{public[name].path}{'.' if member else ''}{member}]"

    if owner.docstring:
        owner.docstring.value = re.sub(r"`([A-Z][\w.]*)`", link, owner.docstring.value)
