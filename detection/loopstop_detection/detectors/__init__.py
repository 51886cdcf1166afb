"""One detector a file, registered here."""

from loopstop_detection.detectors.base import Detector
from loopstop_detection.detectors.delegation import Delegation
from loopstop_detection.detectors.repeat import Repeat
from loopstop_detection.detectors.token_growth import TokenGrowth

DETECTORS: tuple[type[Detector], ...] = (Repeat, Delegation, TokenGrowth)
