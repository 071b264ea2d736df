"""Runs pytest. `python -m pytest` would put the checkout's mindspeed_ops/ ahead of the installed wheel."""

import sys

import pytest

sys.exit(pytest.main())
