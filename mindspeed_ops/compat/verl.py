"""Importing this provides the group "verl". Name it in `VERL_USE_EXTERNAL_MODULES`, and each Ray worker imports it."""

from .stand_ins import provide

provide("verl")
