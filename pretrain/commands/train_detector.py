"""Train the bottom-up detector on Visual Genome's objects and attributes."""

from functools import partial

from pretrain.commands.train import train
from pretrain.detector.spec import DETECTOR

main = partial(train, DETECTOR, __doc__)
