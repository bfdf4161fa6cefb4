"""A stand-in for the model that plays a task's solution through a real harness, to be recorded."""

from collections.abc import Iterable

from proxy.chat import Chat, Reply
from proxy.rendering.renderer import Turn, new_tool_call
from proxy.responder import Answer, Ticket
from sandboxes.presets.preset import Traits
from trees.messages import Message


class Teacher:
    """For one rollout: it runs the solution as one command, and then ends as the harness likes it."""

    def __init__(self, solution: str, traits: Traits) -> None:
        self._commands, self._tool = list(filter(None, [solution, traits.last_command])), traits.shell_tool

    async def respond(self, ticket: Ticket, chat: Chat, turns: Iterable[Turn]) -> Answer:
        if not self._commands or (self._tool and not chat.tools):
            message = Message("assistant", "Done.")
        elif self._tool:
            name, argument = self._tool
            message = Message("assistant", tool_calls=(new_tool_call(name, {argument: self._commands.pop(0)}),))
        else:
            message = Message("assistant", f"```bash\n{self._commands.pop(0)}\n```")
        return Answer.without_tokens(Reply(message, "tool_calls" if message.tool_calls else "end", 1, 1))

    async def cancel(self, call_id: str) -> None:
        """Its answers come at once."""

    def count_tokens(self, chat: Chat) -> int:
        return 1
