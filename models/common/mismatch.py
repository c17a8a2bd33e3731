"""A file and a definition disagree. Which of them is at fault depends on who wrote the definition."""

from ...errors import ModelFileError


class MismatchError(ModelFileError):
    """Its message blames the file. `for_author` is the one to show where the definition is a user's."""

    for_author = ""


def mismatch(fault: str, author_remedy: str) -> MismatchError:
    error = MismatchError(f"{fault} Convert or download the model again.")
    error.for_author = f"{fault} {author_remedy}"
    return error
