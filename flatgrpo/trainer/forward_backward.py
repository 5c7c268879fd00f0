"""TRANSITION"""

from flatgrpo.trainer.policy import Policy

forward = Policy.score
