"""What the chart makes of some values."""

import json

import yaml

from testbed.release import CHART


def render(plane, values, *options):
    return plane.helm("template", "weightsync", CHART, "--values", "-", *options, input=json.dumps(values))


def every(text, kind):
    return [body for body in yaml.safe_load_all(text) if body and body["kind"] == kind]


def one(text, kind):
    (found,) = every(text, kind)
    return found
