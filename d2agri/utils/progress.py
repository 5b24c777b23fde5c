"""The callback interface through which long-running work reports its progress."""


class Progress:
    """Discards all reports. Subclasses display them, as the command line's does."""

    def log_message(self, text: str) -> None:
        """Report a message that stays visible."""

    def update(self, task: str, fraction: float | None, status: str = "") -> None:
        """Report the state of a task.

        Args:
            task: the name of the task.
            fraction: the completed fraction in [0, 1], where 1 ends the task. None if the total is unknown.
            status: a short text that replaces the previous status.
        """


NULL_PROGRESS = Progress()
