"""The kinds of device. A new one is a file here, a line below, and its scheme in `settings.py`."""

from worlds.devices.adb import Adb
from worlds.devices.browser import Browser
from worlds.devices.device import Device
from worlds.devices.mobileworld import MobileWorld

DEVICES: dict[str, type[Device]] = {"adb": Adb, "browser": Browser, "mobileworld": MobileWorld}
