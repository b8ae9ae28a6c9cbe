"""Variables by which the launcher tells its ranks something."""

SAVING_VARIABLE = "ZFX_SAVING_FILE"
"""Names a file that a rank locks while it saves."""
