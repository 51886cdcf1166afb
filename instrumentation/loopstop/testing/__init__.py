"""A scripted model, for testing agents with no API key and no network."""

from loopstop.testing._model import ScriptedModel
from loopstop.testing._script import Call, ModelRequest, Reply, call, say

__all__ = ["Call", "ModelRequest", "Reply", "ScriptedModel", "call", "say"]
