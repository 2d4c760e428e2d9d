"""What the chart makes of some values."""

import json

import yaml

from testbed.cluster import CHART


def render(plane, values, *options):
    return plane.helm("template", "weightsync", CHART, "--values", "-", *options, input=json.dumps(values))


def one(text, kind):
    (found,) = (body for body in yaml.safe_load_all(text) if body and body["kind"] == kind)
    return found
