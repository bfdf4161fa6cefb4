"""The failures that reach a user as a message, and never as a traceback."""


class BadInput(Exception):
    """Something that the user gave is wrong. The message names the place and the cause."""


class Failure(Exception):
    """The work cannot go on, through no fault in the input."""


class Lost(Failure):
    """An actor has died, and its work can be done again."""
