"""Building HTML in which all text stays text."""

import html
from importlib import resources

from .text import printable


class Html(str):
    """Markup. Any other string is escaped."""

    def __html__(self) -> str:
        """By this, Jinja2 knows it too."""
        return self


def tag(name: str, *children: object, **attributes: object) -> Html:
    """An element. `div.row` gives it a class, and None and empty children are left out."""
    name, *classes = name.split(".")
    attributes |= {"class": " ".join(classes)} if classes else {}
    opening = "".join(f' {k.replace("_", "-")}="{_escaped(v)}"' for k, v in attributes.items())
    inside = "".join(_escaped(child) for child in children if child is not None)
    return Html(f"<{name}{opening}>{inside}</{name}>")


def _escaped(value: object) -> str:
    return value if type(value) is Html else html.escape(printable(str(value)))


def asset(package: str | None, name: str) -> Html:
    return Html((resources.files(str(package)) / name).read_text("utf-8"))
