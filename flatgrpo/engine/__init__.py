"""The inference engine, which samples tokens for requests."""

from flatgrpo.engine.engine import NO_SUPPORT_SIZES, Engine, Request, SamplingParams, draw_uniforms

__all__ = ["NO_SUPPORT_SIZES", "Engine", "Request", "SamplingParams", "draw_uniforms"]
