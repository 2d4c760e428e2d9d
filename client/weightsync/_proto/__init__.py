"""Protobuf modules, generated from common/proto by the build."""
