"""What `zfx run` is made of: choosing devices, starting and stopping ranks, and agreeing with other nodes."""
