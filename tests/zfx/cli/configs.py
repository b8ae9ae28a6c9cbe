LLAMA = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 512, "intermediate_size": 512, "vocab_size": 512}


def rows(output):
    """The table of stages."""
    return {line.split()[0]: line.split() for line in output.splitlines() if line[:2] in ("0 ", "1 ", "2 ", "3 ")}
