"""Screens as worlds: a browser, a MobileWorld server or Android, lent by a pool."""
