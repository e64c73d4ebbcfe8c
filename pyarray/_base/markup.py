"""Building HTML in which all text stays text."""

import html
from importlib import resources

from .text import printable


class Html(str):
    """A string that is already markup. Any other string is escaped when it is put in a tag."""

    def __html__(self) -> str:
        """Return the markup. This is how Jinja2 knows not to escape it."""
        return self


def tag(name: str, *children: object, **attributes: object) -> Html:
    """Return an element. A name such as `div.row` has a class. Empty children are left out."""
    name, *classes = name.split(".")
    attributes |= {"class": " ".join(classes)} if classes else {}
    opening = "".join(f' {k.replace("_", "-")}="{_escaped(v)}"' for k, v in attributes.items())
    inside = "".join(_escaped(child) for child in children if child is not None)
    return Html(f"<{name}{opening}>{inside}</{name}>")


def _escaped(value: object) -> str:
    return value if type(value) is Html else html.escape(printable(str(value)))


def asset(package: str | None, name: str) -> Html:
    return Html((resources.files(str(package)) / name).read_text("utf-8"))
