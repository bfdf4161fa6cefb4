"""A stand-in for the model that plays a task's solution through a real harness, to be recorded."""

from collections.abc import Iterable

from campaign.tasks.task import Task
from proxy.chat import Chat, Reply
from proxy.rendering.renderer import Turn
from proxy.responder import Answer, Ticket
from sandboxes.presets.preset import Traits
from trees.messages import Message
from worlds.idiom import Idiom
from worlds.workspace import BASH
from worlds.world import Action


class Teacher:
    """For one rollout: it takes the solution's actions, and then ends as the harness likes it."""

    def __init__(self, task: Task, traits: Traits) -> None:
        commands = [task.solution.command] if task.solution and not task.actions else []
        commands += [traits.last_command] if traits.last_command else []
        self._actions = [*task.actions, *(Action(BASH, {"command": command}) for command in commands)]
        self._idiom = Idiom.of(traits)

    async def respond(self, ticket: Ticket, chat: Chat, turns: Iterable[Turn]) -> Answer:
        message = Message("assistant", "status complete" if self._idiom.writes_actions else "Done.")
        if self._actions and (chat.tools or not self._idiom.shell_tool):
            reply = self._idiom.enact(len(self._actions), self._actions.pop(0).among(chat.tools), "", chat.tools)[0]
            message = reply if reply.role == "assistant" else message
        return Answer.without_tokens(Reply(message, "tool_calls" if message.tool_calls else "end", 1, 1))

    async def cancel(self, call_id: str) -> None:
        """Its answers come at once."""

    def count_tokens(self, chat: Chat) -> int:
        return 1
