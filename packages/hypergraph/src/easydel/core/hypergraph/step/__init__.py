"""One step of a task: its host nodes around one compiled program."""
