"""Draws the README's chart: for each model, each runtime's speed beside ONNX Runtime's."""

from collections.abc import Mapping
from html import escape

COLOURS = {
    "tvm_ext": "#1f7a4d",
    "onnxruntime": "#555f6b",
    "openvino": "#8b96a3",
    "mnn": "#b3bcc6",
    "ncnn": "#c9a66b",
}
WIDTH, HEIGHT, FLOOR, TALLEST, BAR, MARGIN = 820, 250, 218, 150, 27, 20


def svg(speeds: Mapping[str, Mapping[str, float]], caption: str) -> str:
    """`speeds` holds, by model and then by runtime, a multiple of ONNX Runtime's speed."""

    def text(x: float, y: float, words: str, anchor: str = "middle", size: int = 13) -> str:
        place = f'x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-size="{size}"'
        return f"<text {place}>{escape(words)}</text>"

    def box(x: float, y: float, width: float, height: float, fill: str) -> str:
        size = f'width="{width:.0f}" height="{height:.0f}"'
        return f'<rect x="{x:.0f}" y="{y:.0f}" {size} fill="{fill}"/>'

    shapes = [box(0, 0, WIDTH, HEIGHT, "#fff"), text(MARGIN, 20, caption, "start")]
    for position, (name, colour) in enumerate(COLOURS.items()):
        left = MARGIN + 115 * position
        shapes += [box(left, 31, 11, 11, colour), text(left + 16, 41, name, "start")]
    top = max(speed for each in speeds.values() for speed in each.values())
    pitch = (WIDTH - 2 * MARGIN) / len(speeds)
    for number, (model, found) in enumerate(speeds.items()):
        middle = MARGIN + pitch * (number + 0.5)
        shapes.append(text(middle, FLOOR + 20, model))
        for position, (name, colour) in enumerate(COLOURS.items()):
            left, speed = middle + BAR * (position - len(COLOURS) / 2), found.get(name, 0)
            height = TALLEST * speed / top
            label = f"{speed:.2f}" if speed else "–"
            shapes.append(box(left + 1, FLOOR - height, BAR - 2, height, colour))
            shapes.append(text(left + BAR / 2, FLOOR - height - 4, label, size=11))
    frame = f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" fill="#222"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])
