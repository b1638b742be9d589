"""No request that Schemathesis generates causes a server error, or a response that contradicts the OpenAPI document.

TLDP_FUZZ_CASES sets the number of valid and of invalid random cases per operation. It also adds the boundary values of
every field, and repeats a sample of the cases in random order.
"""

import copy
import os
from collections import Counter
from contextlib import suppress
from random import Random

import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.errors import Unsatisfiable
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.faults.workload import assert_counters_match_rows
from tests.harness import TEST_CLOCK_FLAGS, Server
from tests.openapi.scenario import CONFIG, populate_store, rewrite_value

IS_EXTENDED = "TLDP_FUZZ_CASES" in os.environ
CASE_COUNT = int(os.environ.get("TLDP_FUZZ_CASES", "4"))
CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
REWRITTEN_PARTS = ("path_parameters", "query", "body")
MAX_REWRITE_COUNT = 30


def generate_cases(operation, mode):
    cases = []

    @settings(
        max_examples=CASE_COUNT,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=mode))
    def collect_case(case):
        cases.append(case)

    with suppress(Unsatisfiable):  # An operation without inputs has no invalid request.
        collect_case()
    return cases


@pytest.fixture(scope="module")
def cases_by_operation(document, example_bodies):
    """The cases of each operation, starting with a valid one. Generating them is slow, so both stores share them."""
    # The server has no keys, so generated Authorization headers would only repeat requests.
    schema, cases_by_operation = schemathesis.openapi.from_dict(copy.deepcopy(document) | {"security": []}), {}
    for result in schema.get_all_operations():
        operation = result.ok()
        cases = [case for mode in GenerationMode for case in generate_cases(operation, mode)]
        if operation.method.upper() == "POST" and operation.path in example_bodies:
            cases[0].body = example_bodies[operation.path]
        if IS_EXTENDED:
            cases += schema.iter_coverage_cases(
                operation, generation_modes=list(GenerationMode), generation_config=schema.config.generation
            )
        cases_by_operation[operation.label] = cases
    # Advancing the clock closes every quote, so it comes last.
    cases_by_operation["POST /clock"] = cases_by_operation.pop("POST /clock")
    return cases_by_operation


def test_every_operation_is_reached_and_conforms(cases_by_operation, database_url, tmp_path):
    rng, status_counts, failures = Random(1), Counter(), {}
    with (
        Server(tmp_path, CONFIG, *TEST_CLOCK_FLAGS, "--database", database_url) as server,
        requests.Session() as session,
    ):
        session.trust_env = False
        populate_store(server)

        def send_case(generated_case):
            parts = {name: rewrite_value(getattr(generated_case, name), rng) for name in REWRITTEN_PARTS}
            case = generated_case.operation.Case(
                method=generated_case.method, media_type=generated_case.media_type, **parts
            )
            response = case.call(server.url, session)
            try:
                case.validate_response(response, checks=CHECKS)
            except BaseExceptionGroup as group:
                failures.setdefault((case.operation.label, response.status_code), (parts, group.exceptions))
            status_counts[case.operation.label, response.status_code] += 1
            return response.status_code

        for label, cases in cases_by_operation.items():
            assert any(send_case(cases[0]) == 200 for _ in range(MAX_REWRITE_COUNT)), f"{label} never succeeded"
            for case in cases[1:]:
                send_case(case)
        if IS_EXTENDED:
            all_cases = [case for cases in cases_by_operation.values() for case in cases]
            for case in rng.sample(all_cases, len(all_cases) // 4):
                send_case(case)
        print(status_counts.total(), "requests:", sorted(status_counts.items()))
        assert not failures, "\n".join(map(repr, failures.items()))
        assert_counters_match_rows(database_url)
    assert '"level": "error"' not in server.log
