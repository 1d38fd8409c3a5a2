"""State that one test leaves and a later one finds. docs/scheduling.md gives the rules."""

from fastci_action.state.sharing import Sharing
from fastci_action.state.timeline import files_written

__all__ = ["Sharing", "files_written"]
