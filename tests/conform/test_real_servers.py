"""The whole suite against streamsrv, and against the lab's API server and kubelet."""

import secrets

import pytest
import yaml

from streamsrv.conform.checks import CHECKS
from tests.support.server import PODS
from tests.support.tools import LAB

from .support import outcomes
