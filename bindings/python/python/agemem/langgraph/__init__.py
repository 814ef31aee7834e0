"""A checkpoint saver and a store for LangGraph."""

from .saver import AgememSaver
from .store import AgememStore

__all__ = ["AgememSaver", "AgememStore"]
