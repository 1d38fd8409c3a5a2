"""Of these, only rotary embedding has a stand-in."""
