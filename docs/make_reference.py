"""Write reference.md, beside this file, from the docstrings of the public names."""

import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tts_jax

HEAD = """# API reference

<!-- `make reference` writes this page. Edit the docstrings, not the page. -->
<!-- fmt:off -->

`tts` is `tts_jax`. Each signature links to its source file, which for a problem, an algorithm or a
piece of theory opens with the mathematics. An example runs with the names of that file, so put
`tts.` before the public ones. A method that a class inherits is described under its base class.
"""
# The section for each place in the package.
SECTIONS = {
    "Running studies": ("engine", "fusion", "_precision"),
    "Results": ("results",),
    "Algorithms": ("algorithms",),
    "Problems": ("problems", "random"),
    "Step sizes": ("schedules", "tuning"),
    "Catalog": ("catalog",),
    "Theory": ("theory",),
}
# Classes that users are given, and never build.
RETURNED = (tts_jax.Diagnosis, tts_jax.Rate, tts_jax.Result, tts_jax.StepSizeEstimate)
# Hooks that the engine calls on built-in classes.
INTERNAL = {"is_derived"}


def public(module: Any = tts_jax, prefix: str = "tts") -> Iterator[tuple[str, Any]]:
    for name in sorted(module.__all__, key=str.lower):
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public(value, f"{prefix}.{name}")
        elif callable(value):
            yield f"{prefix}.{name}", value


def is_exception(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, Exception)


def signature(function: Any) -> str:
    """Leave out the annotations, whose text depends on the versions of the libraries."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def markdown(docstring: str) -> str:
    """Make a list of `Args:` and a block of the example, and keep the rest from being markup."""
    text, prompt, example = inspect.cleandoc(docstring).partition(">>>")
    text = re.sub(r"(`[^`]*`)|[*<]", lambda found: found[1] or "\\" + found[0], text)

    def arguments(found: re.Match[str]) -> str:
        return re.sub(r"(?m)^(\w[\w, ]*):", r"- `\1`:", textwrap.dedent(found[1]))

    text = re.sub(r"(?m)^Args:\n((?: .*\n?)+)", arguments, text).strip()
    return f"{text}\n\n```pycon\n{prompt}{example}\n```" if prompt else text


def members(cls: type) -> Iterator[str]:
    """Describe the documented methods and properties that no public base class has."""
    bases = [base for _, base in public() if base in cls.__mro__[1:]]
    for name in dir(cls):
        value = getattr(cls, name)
        if name.startswith("_") or name in INTERNAL or any(hasattr(b, name) for b in bases):
            continue
        if isinstance(value, property | functools.cached_property):
            call = name
        elif inspect.isfunction(value) or inspect.ismethod(value):
            call = name + signature(value)
        else:
            continue
        if docstring := inspect.getdoc(value):
            yield f"- `{call}`: " + textwrap.indent(markdown(docstring), "  ").lstrip()


def entry(name: str, value: Any) -> Iterator[str]:
    if not value.__doc__:
        raise ValueError(f"{name} has no docstring")
    yield f"### {name}"
    call = name.rpartition(".")[2]
    if not inspect.isclass(value):
        call += signature(value)
    elif not (is_exception(value) or inspect.isabstract(value) or value in RETURNED):
        call += signature(value.__init__)
    source = Path(inspect.getfile(inspect.unwrap(value))).relative_to(tts_jax.__path__[0])
    yield f"[`{call}`](../tts_jax/{source.as_posix()})"
    yield markdown(value.__doc__)
    if inspect.isclass(value) and (described := list(members(value))):
        yield "\n".join(described)


def reference() -> str:
    section_of = {place: title for title, places in SECTIONS.items() for place in places}
    sections: dict[str, dict[str, Any]] = {title: {} for title in SECTIONS}
    for name, value in sorted(public(), key=lambda item: is_exception(item[1])):
        sections[section_of[value.__module__.split(".")[1]]][name] = value
    index, parts = ["| Section | Names |", "|---|---|"], []
    for title, names in sections.items():
        links = (f"[`{n.rpartition('.')[2]}`](#{n.replace('.', '').lower()})" for n in names)
        index.append(f"| {title} | {', '.join(links)} |")
        parts.append(f"## {title}")
        for name, value in names.items():
            parts += entry(name, value)
    return "\n\n".join([HEAD.strip(), "\n".join(index), *parts]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference(), "utf-8", newline="\n")
