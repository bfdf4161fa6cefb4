import base64

import pytest

from tests.phones import install_adb, lending
from worlds.devices.settings import DeviceTask
from worlds.devices.world import DeviceWorld
from worlds.world import Action, WorldFault


@pytest.fixture
async def phone(tmp_path, monkeypatch):
    calls, worlds = install_adb(tmp_path, monkeypatch), []
    async with lending(urls="adb://emulator-5554") as (pool, settings):

        async def begin(**task):
            worlds.append(DeviceWorld(pool, settings, DeviceTask(**task)))
            await worlds[-1].reset(3)
            return worlds[-1]

        yield begin, calls
        for world in worlds:
            await world.close()


async def test_actions_become_androids_commands(phone):
    begin, calls = phone
    world = await begin(goal="Send it.")
    assert (world.latest.text, world.latest.structure) == ("Send it.", "Button Send [0,0][9,9] checked")
    await world.step(Action("click", {"x": 3, "y": 4}))
    await world.step(Action("long_press", {"x": 3, "y": 4}))
    await world.step(Action("scroll", {"direction": "down"}))
    await world.step(Action("navigate_back"))
    await world.step(Action("open_app", {"app_name": "Settings"}))
    assert [" ".join(call) for call in calls()] == [
        "input keyevent KEYCODE_HOME",
        "input tap 3 4",
        "input swipe 3 4 3 4 1000",
        "input swipe 50 100 50 33 400",
        "input keyevent KEYCODE_BACK",
        "monkey -p com.android.settings -c android.intent.category.LAUNCHER 1",
    ]


async def test_text_stays_text_in_the_phones_shell(phone, tmp_path):
    begin, calls = phone
    world = await begin()
    text = 'it\'s "50%s" $(touch ran) `touch ran`; touch ran & * > ran \\'
    await world.step(Action("input_text", {"text": text}))
    assert "".join(call[2].replace("%s", " ") for call in calls()[1:]) == text
    assert (await world.step(Action("open_app", {"app_name": "x; touch ran"}))).invalid
    assert (await world.step(Action("input_text", {"text": "你好\ntouch ran"}))).invalid
    (tmp_path / "keyboard").write_text("com.android.adbkeyboard/.AdbIME")
    await world.step(Action("input_text", {"text": "你好\ntouch ran"}))
    assert base64.b64decode(calls()[-1][-1]).decode() == "你好\ntouch ran"
    assert not (tmp_path / "ran").exists()


async def test_a_task_is_set_up_and_scored_in_the_phones_shell(phone, tmp_path):
    world = await phone[0](setup="echo $SEED > note", verify="grep -qx 3 note", answer="Two cats")
    assert await world.evaluate() == 0
    assert (await world.step(Action("answer", {"text": " two  Cats"}))).done
    assert await world.evaluate() == 1
    (tmp_path / "note").write_text("4")
    assert await world.evaluate() == 0
    (tmp_path / "unplugged").touch()
    with pytest.raises(WorldFault, match="device 'emulator-5554' not found"):
        await world.evaluate()


async def test_a_check_that_cannot_run_is_a_fault(phone):
    with pytest.raises(WorldFault, match="cannot run"):
        await (await phone[0](verify="sqlite4 x")).evaluate()
