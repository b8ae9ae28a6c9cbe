"""zfx behind other libraries' interfaces."""
