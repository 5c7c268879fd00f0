"""TRANSITION"""

from flatgrpo.trainer.objective import experts_per_token as top_k  # noqa: F401
