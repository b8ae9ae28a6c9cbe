"""The passes that make the ZeRO stages."""
