"""What fills the proxy's hook: contracts on a harness's own calls, a stage's actions, and the user's later turns."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import field, replace

from grading.checklist import UserTurn
from grading.moves import Move, moves_of
from proxy.chat import Chat
from proxy.hooks import BLOCKED, TURN, Interjection
from sandboxes.inside.shell_agent import OUTPUT
from sandboxes.sandbox import Sandbox
from trees.filters import UNDELIVERED, Train, filter_calls, main_line
from trees.messages import Message
from trees.records import Call
from trees.wire import record
from worlds.idiom import Idiom, staged_moves
from worlds.rules import FINISH, Attempt, Enforcer, Rule
from worlds.world import ERROR, Action, Prepared

Referee = Callable[[Sequence[UserTurn], int, Sequence[Move]], Awaitable[bool]]  # whether a turn's required items hold
NOT_RUN = "This was not run, because another call of the same reply was refused."


@record
class Terms:
    """One contract, and the actions that a stage has already taken under it."""

    rules: tuple[str, ...]  # each as JSON
    attempts: tuple[Attempt, ...] = ()


@record
class Script:
    idiom: Idiom = field(default_factory=Idiom)
    train: Train = "main"
    seed: int = 0
    contracts: tuple[Terms, ...] = ()  # the outermost first
    only_finish: bool = False  # the world enforces the rest
    staged: tuple[Prepared, ...] = ()
    turns: tuple[UserTurn, ...] = ()


class Steering:
    def __init__(self, script: Script, sandbox: Sandbox, referee: Referee) -> None:
        self._script, self._idiom, self._referee = script, script.idiom, referee
        self._contracts = [
            (Enforcer(list(map(Rule.model_validate_json, terms.rules)), script.seed, sandbox), terms.attempts)
            for terms in script.contracts
        ]
        self._filtered: dict[Message, Message] = {}  # every request repeats the earlier results

    def opening(self, chat: Chat) -> list[Message]:
        if self._idiom.shell_tool and not chat.tools:  # it is a title, or the like
            return []
        steps = enumerate((one.action, one.result) for one in self._script.staged if one.shown)
        return [message for number, step in steps for message in self._idiom.enact(number, *step, chat.tools)]

    async def filtered(self, chat: Chat) -> list[Message]:
        if self._script.only_finish or not self._contracts:
            return chat.messages
        messages, actions = [], dict[str, Action]()
        for message in chat.messages:
            if message.role == "assistant":
                ids = [call.id for call in message.tool_calls] or [""]
                actions = dict(zip(ids, self._idiom.actions(message, bool(chat.tools)), strict=True))
            elif message.role == "tool" or actions.get("", FINISH) != FINISH:
                if message not in self._filtered:
                    self._filtered[message] = await self._filter(message, actions.get(message.tool_call_id))
                message = self._filtered[message]
            messages.append(message)
        return messages

    async def interject(self, calls: Sequence[Call], index: int) -> Interjection | None:
        call, turns = calls[index], self._script.turns
        actions = self._idiom.actions(call.reply, bool(call.tools))
        if FINISH in actions and index not in main_line(calls):  # a sub-agent's end is not the agent's
            return None
        if reasons := await self._objections(actions, [one for one in calls[:index] if one.dropped != UNDELIVERED]):
            return Interjection(BLOCKED, self._idiom.results(call.reply, reasons))
        if FINISH not in actions or call.turn + 1 >= len(turns):
            return None
        moves = staged_moves(self._script.staged) + moves_of(filter_calls(calls, self._script.train))
        if not await self._referee(turns, call.turn, moves):
            return None
        closing = self._idiom.results(call.reply, ["Done."] * len(actions)) if call.reply.tool_calls else []
        return Interjection(TURN, [*closing, Message("user", turns[call.turn + 1].text)])

    async def _objections(self, actions: list[Action], earlier: Sequence[Call]) -> list[str]:
        """A result for each action if any is refused, since a reply reaches the harness whole or not at all."""
        attempts = [
            (action, call.withheld != BLOCKED)
            for call in (earlier if self._contracts else ())
            for action in self._idiom.actions(call.reply, bool(call.tools))
        ]
        for position, action in enumerate(actions):
            for enforcer, staged in self._contracts if action == FINISH or not self._script.only_finish else ():
                if reason := await enforcer.objection(action, [*staged, *attempts]):
                    return [ERROR + (reason if i == position else NOT_RUN) for i in range(len(actions))]
            attempts.append((action, True))
        return []

    async def _filter(self, result: Message, action: Action | None) -> Message:
        label = OUTPUT if result.role == "user" and result.content.startswith(OUTPUT) else ""
        text = result.content.removeprefix(label)
        for enforcer, _ in reversed(self._contracts):
            text = await enforcer.filtered(text, action)
        return replace(result, content=label + text)
