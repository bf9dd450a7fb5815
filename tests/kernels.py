"""Runs a snippet of C on a target, with the production headers and flags."""

import torch

from cobnut._runtime import open_target, parse_device, prelude


def run_elementwise(device, body, inputs, outputs, headers=""):
    """`body` reads `in[...]` and writes `out[...]` for element `i` of `count`. Returns the outputs, on the CPU."""
    target = open_target(parse_device(device))
    lanes = target.lanes(1, 1, 1)
    types = {torch.float64: "double", torch.int64: "i64"}
    source = f"""{prelude(target.dialect, torch.float64, lanes)}{headers}
    KERNEL(test, i64 count, const {types[inputs.dtype]} *in, {types[outputs.dtype]} *out) {{
        FOR_LANES(i, (int)count) {{ {body} }}
    }}"""
    outputs = outputs.to(target.device)
    target.load(source, "test", lanes)(1, len(inputs), inputs.contiguous().to(target.device), outputs)
    return outputs.cpu()
