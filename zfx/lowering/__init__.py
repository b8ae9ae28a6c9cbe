"""From a rewritten graph to streams, addresses and code. Like a pass, this needs no device."""
