"""Holds recorded exchanges against the OpenAPI description, and the description against them."""

import json
import sys
from urllib.parse import urlsplit

import yaml
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate

given = json.load(sys.stdin)
description = yaml.safe_load(given["description"])
validate(description)


def resolve(part):
    if "$ref" not in part:
        return part
    _, _, kind, name = part["$ref"].split("/")
    return description["components"][kind][name]


def values(content_type, body):
    if content_type == "text/event-stream":
        data = (line for line in body.split("\n") if line.startswith("data: "))
        return [json.loads(line.removeprefix("data: ")) for line in data]
    return [json.loads(line) for line in body.split("\n") if line]


answered, listed = set(), set()
for exchange in given["exchanges"]:
    path, headers = urlsplit(exchange["target"]).path, exchange["headers"]
    if path not in description["paths"]:
        assert path == "/v1/openapi.yaml" or exchange["status"] == 404, exchange
        continue
    operation = description["paths"][path]["get"]
    responses = operation["responses"]
    response = resolve(responses.get(str(exchange["status"]), responses["default"]))
    assert all(name.lower() in headers for name in response.get("headers", {})), exchange
    [content_type] = headers["content-type"]
    schema = response["content"][content_type]["schema"]
    validator = Draft202012Validator({**schema, "components": description["components"]})
    for value in values(content_type, exchange["body"]):
        validator.validate(value)
    answered.add((path, exchange["status"], content_type))

    if "this route takes " in exchange["body"] and exchange["status"] == 400:
        taken = json.loads(exchange["body"])["error"]["message"].split("this route takes ")[1]
        parameters = map(resolve, operation["parameters"])
        assert taken.split(", ") == [it["name"] for it in parameters if it["in"] == "query"], path
        listed.add(path)

for path, methods in description["paths"].items():
    assert path in listed or "parameters" not in methods["get"], path
    for content_type in resolve(methods["get"]["responses"]["200"])["content"]:
        assert (path, 200, content_type) in answered, (path, content_type)
