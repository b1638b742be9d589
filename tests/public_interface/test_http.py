"""The OpenAPI document and the Prometheus metrics stay backward compatible."""

import re

from prometheus_client.parser import text_string_to_metric_families

from tests.public_interface.pins import REQUIRED_INPUT, assert_backward_compatible

ENUMERATED_LABELS = ("state", "kind")


def format_type(schema):
    """Return a compact type expression for a JSON schema, such as `array[Quote]` or `number|null`."""
    if "$ref" in schema:
        return schema["$ref"].rpartition("/")[2]
    if "anyOf" in schema:
        return "|".join(map(format_type, schema["anyOf"]))
    if "items" in schema:
        return f"array[{format_type(schema['items'])}]"
    return schema.get("format") or schema.get("type", "any")


def describe_field(label, schema, requirement):
    """Yield the type, `requirement` (None for an optional field), default and enum values of a field or parameter."""
    default = f" default={schema['default']}" if "default" in schema else ""
    yield f"{label} {format_type(schema)}{default}" + (f" {requirement}" if requirement else "")
    for variant in schema.get("anyOf", [schema]):
        yield from (f"{label} enum={value}" for value in variant.get("enum", ()))


def describe_operation(subject, operation):
    yield f"{subject}: operationId={operation['operationId']}"
    for parameter in operation.get("parameters", ()):
        label = f"{subject}: {parameter['in']} {parameter['name']}"
        yield from describe_field(label, parameter["schema"], REQUIRED_INPUT if parameter.get("required") else None)
    body = operation.get("requestBody", {})
    for media_type, content in body.get("content", {}).items():
        requirement = REQUIRED_INPUT if body.get("required") else None
        yield from describe_field(f"{subject}: body {media_type}", content["schema"], requirement)
    for status_code, response in operation["responses"].items():
        for media_type, content in response.get("content", {}).items():
            yield f"{subject}: response {status_code} {media_type} {format_type(content.get('schema', {}))}"


def find_referenced_schemas(fragment, schemas):
    """Return the names in `schemas` that `fragment` references, directly or transitively."""
    names = set(re.findall(r"#/components/schemas/([\w-]+)", str(fragment)))
    return names.union(*(find_referenced_schemas(schemas[name], schemas) for name in names))


def test_openapi_document_is_compatible(server):
    document = server.get_json("/openapi.json")
    schemas, lines, request_schemas = document["components"]["schemas"], [], set()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            lines += describe_operation(f"{method.upper()} {path}", operation)
            request_schemas |= find_referenced_schemas(operation.get("requestBody"), schemas)
    for name, schema in schemas.items():
        # A new required field breaks callers in a request schema, but not in a response schema.
        requirement = REQUIRED_INPUT if name in request_schemas else "required"
        for field, field_schema in schema.get("properties", {}).items():
            is_required = field in schema.get("required", ())
            lines += describe_field(f"{name}: {field}", field_schema, requirement if is_required else None)
    assert_backward_compatible("openapi.txt", lines)


def test_metric_names_and_labels_are_compatible(server):
    lines = set()
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for sample in family.samples if family.name.startswith("tldp_") else ():
            lines.add(f"{sample.name}: type {family.type}")
            for label, value in sample.labels.items():
                lines.add(f"{sample.name}: label {label}" + (f"={value}" if label in ENUMERATED_LABELS else ""))
    assert_backward_compatible("metrics.txt", sorted(lines))
