"""The one action space of every device, which is MobileWorld's."""

from collections.abc import Iterable
from typing import Any

from proxy.chat import Tool, function_tool
from worlds.toolbox import Toolbox
from worlds.world import Action

Size = tuple[int, int]  # width and height

ACTIONS: dict[str, tuple[str, tuple[str, ...]]] = {
    "click": ("Click or tap a point.", ("x", "y")),
    "double_tap": ("Click or tap a point twice.", ("x", "y")),
    "long_press": ("Press a point and hold it.", ("x", "y")),
    "drag": ("Drag from one point to another.", ("start_x", "start_y", "end_x", "end_y")),
    "swipe": ("Move a finger across the middle of the screen.", ("direction",)),
    "scroll": ("Bring into view what lies in a direction.", ("direction",)),
    "input_text": ("Type into the field that has the focus.", ("text",)),
    "keyboard_enter": ("Press Enter.", ()),
    "open_app": ("Open an app.", ("app_name",)),
    "navigate_back": ("Go back.", ()),
    "navigate_home": ("Go to the home screen.", ()),
    "wait": ("Wait for a second.", ()),
    "ask_user": ("Ask the user a question.", ("text",)),
    "answer": ("Give the answer, which ends the task.", ("text",)),
    "status": ("End the task.", ("goal_status",)),
}
ENDINGS = ("answer", "status")
DIRECTIONS = {"up": (0, -1), "down": (0, 1), "left": (-1, 0), "right": (1, 0)}
OPPOSITE = {"up": "down", "down": "up", "left": "right", "right": "left"}
_WORDS: dict[str, dict[str, Any]] = {
    "direction": {"type": "string", "enum": list(DIRECTIONS)},
    "goal_status": {"type": "string", "enum": ["complete", "infeasible"]},
    "text": {"type": "string", "minLength": 1, "maxLength": 2000},
    "app_name": {"type": "string", "minLength": 1, "maxLength": 200},
}


class ActionSpace:
    """Points are in pixels, or else name the cells of a `grid` by `grid` lattice over the screen."""

    def __init__(self, names: Iterable[str], size: Size, grid: int | None) -> None:
        self._size, self._extent = size, (grid, grid) if grid else size
        self.schemas = {name: self._schema(ACTIONS[name][1]) for name in names}
        self._toolbox = Toolbox(function_tool(name, ACTIONS[name][0], schema) for name, schema in self.schemas.items())

    def tools(self) -> list[Tool]:
        return self._toolbox.tools

    def objection(self, action: Action) -> str | None:
        if action.name not in self.schemas:
            return f"there is no such action. There are: {', '.join(self.schemas)}"
        texts = [value for value in action.arguments.values() if isinstance(value, str)]
        if any(letter == "\0" or "\ud800" <= letter <= "\udfff" for text in texts for letter in text):
            return f"{action.name}: the text holds a character that cannot be typed"
        return (objection := self._toolbox.objection(action)) and f"{action.name}: {objection}"

    def in_pixels(self, action: Action) -> Action:
        def convert(name: str, value: Any) -> Any:
            return value if name in _WORDS else int((value + 0.5) * self._size[_axis(name)] / self._extent[_axis(name)])

        return Action(action.name, {name: convert(name, value) for name, value in action.arguments.items()})

    def _schema(self, names: tuple[str, ...]) -> dict[str, Any]:
        properties = {
            name: _WORDS.get(name) or {"type": "integer", "minimum": 0, "maximum": self._extent[_axis(name)] - 1}
            for name in names
        }
        return {"type": "object", "properties": properties, "required": list(names), "additionalProperties": False}


def stroke(action: Action, size: Size) -> tuple[int, int, int, int]:
    """Where the finger starts and ends, in a drag, a swipe or a scroll."""
    given = action.arguments
    if action.name == "drag":
        return given["start_x"], given["start_y"], given["end_x"], given["end_y"]
    across, down = DIRECTIONS[given["direction"] if action.name == "swipe" else OPPOSITE[given["direction"]]]
    x, y = size[0] // 2, size[1] // 2
    return x, y, x + across * size[0] // 3, y + down * size[1] // 3


def _axis(name: str) -> int:
    return "xy".index(name[-1])
