"""TRANSITION: see layers.py."""

from flatgrpo.model.layers import fused_experts as fused, routers  # noqa: F401
