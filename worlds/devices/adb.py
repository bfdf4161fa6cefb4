"""An Android phone or emulator, through the `adb` program: `adb://SERIAL?server=HOST:PORT`."""

import asyncio
import base64
import re
import shlex
from contextlib import suppress

from worlds.devices.actions import ACTIONS, stroke
from worlds.devices.device import Device, DeviceFault, Effect, Unanswered
from worlds.devices.screens import Screen, android_structure
from worlds.devices.settings import DeviceSettings, DeviceTask
from worlds.world import Action, WorldFault

KEYS = {"navigate_back": "KEYCODE_BACK", "navigate_home": "KEYCODE_HOME", "keyboard_enter": "KEYCODE_ENTER"}
STATUS = "arborl-status:"  # adb's own status does not tell a command that failed from a phone that has gone
DUMP = "f=/data/local/tmp/arborl.xml; uiautomator dump $f >/dev/null && cat $f; rm -f $f"


class Adb(Device):
    ACTIONS = tuple(name for name in ACTIONS if name != "ask_user")
    RESETS = False  # a message that was sent stays sent

    def __init__(self, url: str, settings: DeviceSettings) -> None:
        super().__init__(url, settings)
        serial, _, server = url.removeprefix("adb://").partition("?server=")
        self._adb = ["adb", *(["-L", f"tcp:{server}"] if server else []), "-s", serial]
        self._task, self._answer, self._size = DeviceTask(), "", (0, 0)

    @classmethod
    def objection(cls, settings: DeviceSettings, task: DeviceTask) -> str | None:
        return "a phone knows no task by name: give `goal`, with `verify` or `answer`" if task.task else None

    async def check(self) -> None:
        if (await self._run("getprop", "sys.boot_completed")).strip() != "1":
            raise DeviceFault(f"{self.url} has not finished booting")

    async def start(self, task: DeviceTask, seed: int) -> str:
        self._task = task
        await self._run("input", "keyevent", KEYS["navigate_home"])
        for command in task.setup:
            await self._run("env", f"SEED={seed}", "sh", "-c", command)
        return task.goal

    async def act(self, action: Action) -> Effect:
        given = action.arguments
        match action.name:
            case "click":
                await self._run("input", "tap", given["x"], given["y"])
            case "double_tap":  # `input` is too slow to start for one to follow the other
                tap = f"input tap {given['x']} {given['y']}"
                await self._run("sh", "-c", f"{tap} & sleep 0.1; {tap}; wait")
            case "long_press":
                await self._run("input", "swipe", *(given["x"], given["y"]) * 2, 1000)
            case "drag" | "swipe" | "scroll":
                await self._run("input", "swipe", *stroke(action, self._size), 400)
            case "input_text":
                return await self._type(given["text"])
            case "open_app":
                return await self._open(given["app_name"])
            case "answer":
                self._answer = given["text"]
            case "wait":
                await asyncio.sleep(1)
            case name if name in KEYS:
                await self._run("input", "keyevent", KEYS[name])
        return Effect()

    async def look(self) -> Screen:
        _, dump = await self._shell("sh", "-c", DUMP)
        try:
            screen = Screen.read(await self._call("exec-out", "screencap -p"), android_structure(dump))
        except ValueError as error:
            raise DeviceFault(f"{self.url}: {error}") from error
        self._size = screen.size
        return screen

    async def score(self) -> float:
        verify, answer = self._task.verify, self._task.answer
        if not verify and answer is None:
            raise WorldFault("the task has neither `verify` nor `answer`, so it has no score")
        status, output = await self._shell("sh", "-c", verify) if verify else (0, "")
        if status in (126, 127):
            raise WorldFault(f"`verify` cannot run on {self.url}: {output[-300:].strip()}")
        return float(not status and (answer is None or answer.casefold().split() == self._answer.casefold().split()))

    async def _type(self, text: str) -> Effect:
        if text.isascii() and text.isprintable():
            for piece in re.split(r"(?<=%)(?=s)", text):  # `input` reads %s as a space
                await self._run("input", "text", piece.replace(" ", "%s"))
        elif "adbkeyboard" in await self._run("settings", "get", "secure", "default_input_method"):
            encoded = base64.b64encode(text.encode()).decode()
            await self._run("am", "broadcast", "-a", "ADB_INPUT_B64", "--es", "msg", encoded)
        else:
            return Effect("this phone can type only one line of ASCII", refused=True)
        return Effect()

    async def _open(self, name: str) -> Effect:
        packages = re.findall(r"^package:(\S+)", await self._run("pm", "list", "packages"), re.MULTILINE)
        word = "".join(name.lower().split())
        for package in sorted((it for it in packages if word in (it.lower(), *it.lower().split(".")[1:])), key=len)[:8]:
            if not (await self._shell("monkey", "-p", package, "-c", "android.intent.category.LAUNCHER", 1))[0]:
                return Effect()
        return Effect("there is no app of that name", refused=True)

    async def _run(self, *words: object) -> str:
        status, output = await self._shell(*words)
        if status:
            raise DeviceFault(f"{self.url}: `{' '.join(map(str, words))[:200]}` failed: {output[-300:].strip()}")
        return output

    async def _shell(self, *words: object) -> tuple[int, str]:
        """adb hands its arguments to the phone's shell as one line, so each word is quoted for that."""
        said = await self._call("shell", f"{shlex.join(map(str, words))} 2>&1; echo {STATUS}$?")
        output, mark, status = said.decode(errors="replace").rpartition(STATUS)
        if not mark or not status.strip().isdigit():
            raise Unanswered(f"{self.url} went away in the middle of a command")
        return int(status), output

    async def _call(self, *arguments: str) -> bytes:
        pipe, nothing = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
        try:
            adb = await asyncio.create_subprocess_exec(*self._adb, *arguments, stdin=nothing, stdout=pipe, stderr=pipe)
        except OSError as error:
            raise DeviceFault(f"adb cannot be started: {error.strerror}. Install Android's platform tools") from error
        try:
            output, errors = await adb.communicate()
        finally:
            with suppress(ProcessLookupError):
                adb.kill()
        if adb.returncode:
            raise Unanswered(f"{self.url}: {errors[-300:].decode(errors='replace').strip()}")
        return output
