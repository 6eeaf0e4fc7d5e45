"""The error for bad rows and messages, which says where they are."""


class DataError(ValueError):
    def __init__(self, where: object, problem: str) -> None:
        super().__init__(f"{where}: {problem}")
