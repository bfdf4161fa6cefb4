"""Whether a prediction is right."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from campaign.grounding.coordinates import Size
from campaign.grounding.items import POINTED, Box, Item
from campaign.grounding.replies import REFUSAL, Action, Point, read_action, read_point

NEAR = 0.14  # of the screen's diagonal
MIN_F1 = 0.5
ROUNDING = 1e-6  # pixels: scaling must not push a point off an edge


@dataclass(frozen=True)
class Verdict:
    correct: bool
    readable: bool = True
    right_type: bool | None = None  # of an action


def judge(item: Item, reply: str, frame: Size, size: Size) -> Verdict:
    """The reply's coordinates are out of `frame`, and the screenshot has `size`."""
    if wanted := item.action():
        return _judge_action(item, wanted, read_action(reply), frame, size)
    if (point := read_point(reply)) is None:
        return Verdict(False, readable=False)
    if point == REFUSAL or item.box_type == "refusal":
        return Verdict(point == REFUSAL and item.box_type == "refusal")
    point = _in_pixels(point, frame, size)
    if item.box_type == "polygon":
        return Verdict(in_polygon(point, list(map(float, item.answer))))
    return Verdict(in_box(point, item.boxes()[0]))


def in_box(point: Point, box: Box) -> bool:
    """Either pair of opposite corners will do: UI-Vision has both."""
    spans = zip(point, box[:2], box[2:], strict=True)
    return all(min(a, b) - ROUNDING <= value <= max(a, b) + ROUNDING for value, a, b in spans)


def in_polygon(point: Point, numbers: Sequence[float]) -> bool:
    corners, (x, y), inside = list(zip(numbers[::2], numbers[1::2], strict=True)), point, False
    for (x1, y1), (x2, y2) in zip(corners, corners[1:] + corners[:1], strict=True):
        side = (x2 - x1) * (y - y1) - (y2 - y1) * (x - x1)
        if abs(side) <= ROUNDING * math.hypot(x2 - x1, y2 - y1) and in_box(point, (x1, y1, x2, y2)):
            return True
        inside ^= (y1 > y) != (y2 > y) and (side > 0) == (y2 > y1)  # the edge crosses a ray to the right
    return inside


def token_f1(said: str, wanted: str) -> float:
    ours, theirs = set(said.lower().split()), set(wanted.lower().split())
    return 2 * len(ours & theirs) / (len(ours) + len(theirs) or 1)


def _judge_action(item: Item, wanted: Action, said: Action | None, frame: Size, size: Size) -> Verdict:
    if said is None or said.kind != wanted.kind:
        return Verdict(False, readable=said is not None, right_type=False)
    if wanted.kind in POINTED and wanted.point:
        if said.point is None:
            return Verdict(False, readable=False, right_type=True)
        point = _in_pixels(said.point, frame, size)
        target = _in_pixels(wanted.point, size if "action_type" in item.answer else (1000, 1000), size)
        near = math.dist(point, target) <= NEAR * math.hypot(*size) + ROUNDING
        return Verdict(near or any(in_box(point, box) for box in item.boxes()), right_type=True)
    similar = wanted.kind in ("type", "open_app") and token_f1(said.text, wanted.text) > MIN_F1
    return Verdict(similar or said.text.lower() == wanted.text.lower(), right_type=True)


def _in_pixels(point: Point, frame: Size, size: Size) -> Point:
    return point[0] * size[0] / frame[0], point[1] * size[1] / frame[1]
