"""A scripted model, for testing agents with no API key and no network, and a bait to test their stop with."""

from loopstop.testing._bait import assert_stopped, bait
from loopstop.testing._model import ScriptedModel
from loopstop.testing._script import Call, ModelRequest, Reply, call, say

__all__ = ["Call", "ModelRequest", "Reply", "ScriptedModel", "assert_stopped", "bait", "call", "say"]
