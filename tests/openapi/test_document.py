"""The OpenAPI document agrees with the manual, and a TypeScript client that is generated from it compiles."""

import json
import re
import shutil
import subprocess
from pathlib import Path

from tests.conftest import require_program
from tldp_pricing.errors import PROBLEM_TYPE_PREFIX

PROJECT_ROOT = Path(__file__).parents[2]
NODE_MODULES = Path(__file__).with_name("node_modules")
CURL_PATTERN = re.compile(r"curl [^\n]*?:8000(/[\w/]+) [^\n]*?-d '(\{.*?\})'", re.DOTALL)

# Each `@ts-expect-error` line fails the compilation if the generated types accept the line below it.
TYPESCRIPT_PROGRAM = """
import createClient from "openapi-fetch";
import type { operations, paths } from "./pricing";

const client = createClient<paths>();
const { data, error } = await client.POST("/quote", { body: { market: "shop", shown: false } });
const result: number | string = data ? data.price : error.type;
const receipt: operations["record_feedback"]["responses"][200]["content"]["application/json"] = {
  quote_id: "order-17",
  status: "recorded",
};
// @ts-expect-error
await client.POST("/feedback", { body: { quote_id: "order-17" } });
// @ts-expect-error
await client.POST("/quote", { body: { market: "shop", min_price: "10" } });
"""


def list_curl_requests():
    """Return (path, body) for each curl command in the manual."""
    pages = [PROJECT_ROOT / "README.md", *PROJECT_ROOT.glob("docs/*.md")]
    matches = [match for page in pages for match in CURL_PATTERN.findall(page.read_text(encoding="utf-8"))]
    assert matches
    return [(path, json.loads(body)) for path, body in matches]


def test_manual_lists_every_problem_type(document):
    section = (PROJECT_ROOT / "docs" / "api.md").read_text(encoding="utf-8").partition("\n## Errors")[2]
    names = re.findall(r"`([a-z-]+)`", " ".join(re.findall(r"^\| \d{3} \|(.*?)\|", section, re.MULTILINE)))
    problem_types = document["components"]["schemas"]["Problem"]["properties"]["type"]["examples"]
    assert sorted(PROBLEM_TYPE_PREFIX + name for name in names) == problem_types


def test_operation_ids_are_unique(document):
    ids = [operation["operationId"] for operations in document["paths"].values() for operation in operations.values()]
    assert len(ids) == len(set(ids))


def test_generated_client_compiles_with_documented_bodies(document, example_bodies, tmp_path):
    node = require_program(shutil.which("node"), "Node.js")
    require_program(NODE_MODULES.is_dir(), "TypeScript (`npm ci` in tests/openapi)")
    (tmp_path / "node_modules").symlink_to(NODE_MODULES)
    (tmp_path / "package.json").write_text('{"type": "module"}')
    (tmp_path / "openapi.json").write_text(json.dumps(document))
    program = TYPESCRIPT_PROGRAM
    for path, body in (*example_bodies.items(), *list_curl_requests()):
        parameters = {"params": {"path": {"name": "shop"}}} if "{name}" in path else {}
        program += f'await client.POST("{path}", {json.dumps({"body": body} | parameters)});\n'
    (tmp_path / "checkout.ts").write_text(program)
    for command in (
        "openapi-typescript openapi.json --output pricing.ts",
        "tsc checkout.ts --strict --noEmit --skipLibCheck --target es2022 --module preserve --lib es2022,dom",
    ):
        program_name, *arguments = command.split()
        result = subprocess.run(
            [node, NODE_MODULES / ".bin" / program_name, *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
