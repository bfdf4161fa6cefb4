"""Between a harness's messages and actions. Whatever its shell tool is called, a command is the action `bash`."""

import json
import re
from collections.abc import Sequence

from grading.moves import Move, is_error, is_named
from proxy.chat import Tool
from sandboxes.inside import gui_agent
from sandboxes.inside.mcp_client import SERVER
from sandboxes.inside.shell_agent import COMMAND, OUTPUT
from sandboxes.presets.preset import Traits
from trees.messages import Message, ToolCall
from trees.wire import record
from worlds.devices.actions import ACTIONS, ActionSpace
from worlds.rules import FINISH
from worlds.workspace import BASH
from worlds.world import Action, Prepared

_SCHEMAS = ActionSpace(ACTIONS, (1, 1), None).schemas  # for the order of their arguments


@record
class Idiom:
    shell_tool: tuple[str, str] | None = None  # as in `Traits`
    last_command: str = ""
    writes_actions: bool = False

    @classmethod
    def of(cls, traits: Traits) -> "Idiom":
        return cls(traits.shell_tool, traits.last_command, traits.writes_actions)

    def actions(self, reply: Message, has_tools: bool) -> list[Action]:
        """One for each tool call. A harness with no tools is taken to run fenced commands."""
        if reply.tool_calls:
            return list(map(self.action, reply.tool_calls))
        if self.writes_actions:
            return [Action(*gui_agent.read(reply.content, _SCHEMAS))]
        fenced = None if has_tools else COMMAND.search(reply.content)
        return [Action(BASH, {"command": fenced[1].strip()}) if fenced else FINISH]

    def action(self, call: ToolCall) -> Action:
        # JSON can spell half a surrogate pair, which no text can hold.
        arguments = json.loads(json.dumps(call.parsed_arguments() or {}, ensure_ascii=False).encode(errors="replace"))
        if not self.shell_tool or call.name != self.shell_tool[0]:
            return Action(re.sub(rf"^(mcp__)?{SERVER}__", "", call.name), arguments)
        command = str(arguments.get(self.shell_tool[1], ""))
        return FINISH if self.last_command and self.last_command in command else Action(BASH, {"command": command})

    def results(self, reply: Message, texts: Sequence[str]) -> list[Message]:
        pairs = zip(reply.tool_calls, texts, strict=False)
        return [Message("tool", text, tool_call_id=call.id) for call, text in pairs] or [Message("user", texts[0])]

    def enact(self, number: int, action: Action, result: str, tools: list[Tool]) -> list[Message]:
        """The messages that there would be, had the agent taken this action."""
        if self.writes_actions:
            order = ACTIONS[action.name][1] if action.name in ACTIONS else action.arguments
            line = gui_agent.write(action.name, [action.arguments.get(name, "") for name in order])
            return [Message("assistant", line), Message("user", result)]
        if action.name == BASH and not tools:
            command = action.arguments["command"]
            return [Message("assistant", f"```bash\n{command}\n```"), Message("user", OUTPUT + result)]
        name, arguments = action.name, action.arguments
        if name == BASH and self.shell_tool:
            name, arguments = self.shell_tool[0], {self.shell_tool[1]: arguments["command"]}
        offered, text = {tool["function"]["name"] for tool in tools}, json.dumps(arguments, ensure_ascii=False)
        if not (known := min((one for one in offered if is_named(one, name)), key=len, default=None)):
            return [Message("user", f"This has been done already: {name} {text}\n{result}")]
        reply = Message("assistant", tool_calls=(ToolCall(f"staged{number:03d}", known, text),))
        return [reply, *self.results(reply, [result])]


def staged_moves(staged: Sequence[Prepared]) -> list[Move]:
    """What a stage did counts for a checklist, or repeating it would pay. Its steps come before the first call."""
    moves = []
    for number, one in enumerate(staged, -len(staged)):
        name, arguments = one.action.name, one.action.arguments
        reply = Message("assistant", tool_calls=(ToolCall("", name, json.dumps(arguments)),))
        moves.append(
            Move(number, 0, reply, (Message("tool", one.result),), ((name, arguments),) * (not is_error(one.result)))
        )
    return moves
