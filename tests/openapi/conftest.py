import pytest

from tldp_pricing.api.app import create_app
from tldp_pricing.api.auth import ApiKeys


@pytest.fixture(scope="package")
def document():
    """The OpenAPI document."""
    return create_app(None, ApiKeys())._app.openapi()


@pytest.fixture(scope="package")
def example_bodies(document):
    """The example request body of each POST path that has a body."""
    bodies = {}
    for path, operations in document["paths"].items():
        if request_body := operations.get("post", {}).get("requestBody"):
            schema_name = request_body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
            (bodies[path],) = document["components"]["schemas"][schema_name]["examples"]
    return bodies
