"""Small SVG pictures. Matplotlib would add a quarter of a second for each candidate."""

from __future__ import annotations

from xml.etree import ElementTree

from discovery.review.page.markdown import visible

INK, FAINT, RULED, ACCENT, TINT = "#1f272d", "#5f7281", "#d1d9e1", "#2272b4", "#eef5fc"


class Picture:
    def __init__(self, width: float, height: float, shown_width: float, shown_height: float) -> None:
        """It is drawn at one size, and scaled to fit the other."""
        self._root = ElementTree.Element(
            "svg",
            {
                "xmlns": "http://www.w3.org/2000/svg",
                "width": f"{shown_width:g}",
                "height": f"{shown_height:g}",
                "viewBox": f"0 0 {width:g} {height:g}",
                "font-family": "system-ui, sans-serif",
                "font-size": "11",
                "style": "background: white",
            },
        )

    def add(self, shape: str, **attributes: float | str) -> ElementTree.Element:
        """An underscore in an attribute's name stands for a hyphen."""
        named = {
            name.replace("_", "-"): value if isinstance(value, str) else f"{round(value, 1):g}"
            for name, value in attributes.items()
        }
        return ElementTree.SubElement(self._root, shape, named)

    def text(self, text: str, x: float, y: float, anchor: str = "middle", **style: float | str) -> None:
        self.add("text", x=x, y=y, text_anchor=anchor, **{"fill": FAINT, **style}).text = visible(text)

    def __str__(self) -> str:
        return ElementTree.tostring(self._root, encoding="unicode")
