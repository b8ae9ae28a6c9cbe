"""Weights that were one in the whole model, and that a cut has put in different stages, where they'd train apart."""

import logging
from collections import defaultdict

from zfx import torch_private
from zfx.engine.pipelines import Pipeline
from zfx.errors import OptionError

logger = logging.getLogger("zfx")
SAMPLE = 16


def refuse_declared_ties(pipeline: Pipeline) -> None:
    """A cut leaves no trace of a tie, but transformers' models list theirs. Frozen copies stay equal."""
    for index, engine in pipeline.parts.items():
        for prefix, module in engine.model.named_modules():
            if not getattr(vars(module).get("config"), "tie_word_embeddings", False):
                continue
            own = dict(module.named_parameters(remove_duplicate=False))
            for pair in vars(module).get("all_tied_weights_keys", {}).items():
                here = [own[name] for name in pair if name in own]
                if len(here) == 1 and here[0].requires_grad:
                    first, second = (f"{prefix}.{name}".lstrip(".") for name in pair)
                    raise OptionError(
                        f"{first} is tied to {second}, but stage {index} has only one of them, so they would train "
                        "apart. Freeze them, or set config.tie_word_embeddings = False to train two copies."
                    )


def warn_of_likely_ties(pipeline: Pipeline, doing: str) -> None:
    """Other models' ties show only in equal values. So do copies of a layer, but their names differ only in numbers."""
    own = []
    for index, engine in pipeline.parts.items():
        for name, master in engine.masters.items():
            with torch_private.without_torch_function():
                values = tuple(torch_private.local_tensor(master).detach().flatten()[:SAMPLE].tolist())
            if master.requires_grad and len(set(values)) == SAMPLE:
                own.append(((tuple(master.shape), values), index, name))
    alike = defaultdict(list)
    for look, index, name in (entry for entries in pipeline.from_each_place(own, doing) for entry in entries):
        alike[look].append((index, name))
    for indexes, names in (zip(*members, strict=True) for members in alike.values()):
        kinds = {"".join(letter for letter in name if not letter.isdigit()) for name in names}
        if len(set(indexes)) > 1 and len(kinds) > 1 and pipeline.world.rank == 0:
            logger.warning(
                "%s begin with the same values. If they were tied, they now train apart in their stages.",
                " and ".join(names),
            )
