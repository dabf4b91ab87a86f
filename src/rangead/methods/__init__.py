"""The ways to choose what to watch and to build a Detector from normal features."""

from rangead.methods.auto import MAX_VIEW_ROWS, Auto
from rangead.methods.budget import share_out
from rangead.methods.extension import extended
from rangead.methods.fusion import clump_of, learn_fusion, straight_fusion
from rangead.methods.groups import FREQUENT_COUNT
from rangead.methods.method import CEILING, Method, counting_detector
