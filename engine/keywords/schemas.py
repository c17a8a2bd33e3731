"""JSON schemas of Pydantic models and of functions. Only a call that has one of those imports this."""

import inspect
from types import FunctionType, MethodType
from typing import Any

import docstring_parser
from pydantic import BaseModel, PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from ...errors import OptionError


class _Untitled(GenerateJsonSchema):
    """A title that repeats the name only lengthens the prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def model_schema(model: type, keyword: str) -> dict[str, Any]:
    if not issubclass(model, BaseModel):
        raise OptionError(f"{keyword} is the class {model.__name__}; a class must derive from pydantic.BaseModel.")
    try:
        return model.model_json_schema()
    except (PydanticUserError, AttributeError) as error:  # BaseModel itself gives the second
        raise OptionError(f"{model.__name__} has no JSON schema: {_reason(error)}. Use types that JSON has.") from error


def function_tool(function: Any) -> dict[str, Any]:
    """In OpenAI's shape."""
    name = getattr(function, "__name__", "")
    if type(function) not in (FunctionType, MethodType) or not name.isidentifier():
        raise OptionError(f"The tool {function!r} is not a named Python function or method. Wrap it in a `def`.")
    for parameter in inspect.signature(function).parameters.values():
        place = f"The parameter `{parameter}` of the tool {name}"
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise OptionError(f"{place} cannot be passed by its name, as a model does. Use named parameters only.")
        if parameter.annotation is parameter.empty:
            raise OptionError(f"{place} has no type. Annotate it, as in `{parameter.name}: str`.")
    try:
        schema = TypeAdapter(function).json_schema(schema_generator=_Untitled)
    except (PydanticUserError, NameError) as error:
        remedy = "Annotate it with types that JSON has, or with Pydantic models"
        raise OptionError(f"The tool {name} cannot be described: {_reason(error)}. {remedy}.") from error
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    for told in docstring.params:
        if told.description and told.arg_name in schema["properties"]:
            schema["properties"][told.arg_name].setdefault("description", told.description)
    description = (docstring.description or "").strip()
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def _reason(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
