"""The names, signatures and model fields that `tldp_pricing.client` exports stay backward compatible."""

import inspect

from pydantic import BaseModel

from tests.public_interface.pins import REQUIRED_INPUT, assert_backward_compatible
from tldp_pricing import client

REQUEST_MODELS = (client.Ask, client.Feedback)
PROTOCOL_METHODS = ("__init__", "__enter__", "__exit__", "__aenter__", "__aexit__")


def describe_parameters(subject, method):
    for index, parameter in enumerate(list(inspect.signature(method).parameters.values())[1:]):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{subject}: {parameter.kind.description} arguments"
            continue
        position = "keyword" if parameter.kind == parameter.KEYWORD_ONLY else f"position {index}"
        default = REQUIRED_INPUT if parameter.default is parameter.empty else f"default={parameter.default!r}"
        yield f"{subject}: {parameter.name} {position} {default}"


def describe_class(name, exported_class):
    if issubclass(exported_class, BaseModel):
        for field_name, field in exported_class.model_fields.items():
            is_required_input = field.is_required() and exported_class in REQUEST_MODELS
            yield f"{name}: {field_name}" + (f" {REQUIRED_INPUT}" if is_required_input else "")
    elif issubclass(exported_class, Exception):
        yield from (f"{name}: subclass of {base.__name__}" for base in exported_class.__mro__[1:-2])
    else:
        for method_name, method in inspect.getmembers(exported_class, inspect.isfunction):
            if not method_name.startswith("_") or method_name in PROTOCOL_METHODS:
                yield f"{name}: {'async def' if inspect.iscoroutinefunction(method) else 'def'} {method_name}"
            if not method_name.startswith("_") or method_name == "__init__":
                yield from describe_parameters(f"{name}.{method_name}", method)
                # Marks a method without parameters as released, so that a new required one is reported.
                yield f"{name}.{method_name}: self"


def test_client_exports_are_compatible():
    lines = [f"__all__: {name}" for name in client.__all__]
    for name in client.__all__:
        if inspect.isclass(exported := getattr(client, name)):
            lines += describe_class(name, exported)
    assert_backward_compatible("client.txt", lines)


def test_client_errors_expose_released_attributes():
    error = client.Refused(422, "market is required")
    assert (error.status, error.detail) == (422, "market is required")
    assert client.Unavailable("timed out", retry_after=2).retry_after == 2
