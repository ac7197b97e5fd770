"""The checks are in the package's top-level ``patches/``."""

from ...patches.checks import (
    Changed,
    expect_attributes,
    expect_module_to_use,
    expect_parameters,
    expect_settable,
    replace,
)

__all__ = [
    "Changed",
    "expect_attributes",
    "expect_module_to_use",
    "expect_parameters",
    "expect_settable",
    "replace",
]
