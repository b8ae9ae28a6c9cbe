import functools
from collections import Counter

import torch

from tests import architectures
from zfx.engine.call_scope import RegionRun
from zfx.engine.compiled_model import Engine
from zfx.ir import ops
from zfx.ir.graph import info, is_inner_exchange, op_name, phase_of, value_of

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 8}
WITH_ROUTER_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 0.1}


def _decoder(name, checkpointed, settings):
    model = architectures.build(name, "CausalLM", **(architectures.DECODER | {"use_cache": False} | settings))
    if checkpointed:
        model.activation_checkpointing_enable()
    return model


def decoder(name="llama", checkpointed=False, **settings):
    return functools.partial(_decoder, name, checkpointed, settings)


def mixture(**settings):
    return decoder("qwen3_moe", **(EXPERTS | WITH_ROUTER_LOSS | settings))


def ragged(generator, step=0, rank=0):
    """No mask, and a length that the ranks seldom divide."""
    tokens = torch.randint(3, architectures.VOCABULARY, (2, 9 + step + rank), generator=generator)
    return {"input_ids": tokens, "labels": tokens}


def uneven(generator, step=0, rank=0):
    """Each rank keeps its length."""
    return ragged(generator, 0, rank)


def fixed(generator, step=0, rank=0):
    return ragged(generator, 3)


def packed(generator, step=0, rank=0):
    tokens = torch.randint(3, architectures.VOCABULARY, (1, 11), generator=generator)
    positions = torch.cat([torch.arange(length) for length in (3 + step, 6 - step, 2)])[None]
    return {"input_ids": tokens, "position_ids": positions, "labels": tokens}


def collectives(model):
    """Those of the last call, by phase, op and what travels: an axis's activations, or "block" or "whole" buckets."""

    def cargo(node):
        if is_inner_exchange(node):
            return info(node).axes[0]
        return "block" if any(value_of(operand).is_block for operand in node.all_input_nodes) else "whole"

    runs = (event for event in Engine.of(model).last_call.events if isinstance(event, RegionRun))
    nodes = (node for run in runs for node in run.compiled.latest.graph.nodes if node.target in ops.COLLECTIVES)
    return Counter((str(phase_of(node)), op_name(node), cargo(node)) for node in nodes)
