"""State that one test leaves and a later one finds. docs/scheduling.md gives the rules."""

from fastci_action.shared_state.sharing import Sharing
from fastci_action.shared_state.timeline import files_written

__all__ = ["Sharing", "files_written"]
