"""Finds known faults of TensorRT-RTX with no GPU, in the program that a plan holds as text."""

import re


def _programs(plan):
    """The tensors and the instructions of each profile's program."""
    text = plan.decode("latin-1")
    programs = re.findall(r"\ndescriptors \{(.*?)\nmain \{(.*?)\n\}", text, re.S)
    assert programs
    return programs


def _names(field, instruction):
    lists = re.findall(rf'\b{field}=\{{((?:\s*"[^"]*")*)', instruction)
    return {name for each in lists for name in re.findall(r'"([^"]*)"', each)}


def _instructions(main):
    return re.split(r"\n  (?=\w+=\{)", main)


def overwritten_constants(plan):
    """The constants on the host that are read after another one was written to their address."""
    found = set()
    for tensors, main in _programs(plan):
        pattern = r'name="(__d\^[^"]*)" offset=(\d+) rank0=\d region="(\w+)"'
        addresses = {name: tuple(address) for name, *address in re.findall(pattern, tensors)}
        held = {}
        for each in _instructions(main):
            read = (_names("input", each) | _names("input_args", each)) & addresses.keys()
            found |= {name for name in read if held.get(addresses[name], name) != name}
            held |= {addresses[name]: name for name in _names("output", each) & addresses.keys()}
    return found


def reduced_in_place(plan):
    """The tensors that one kernel with a reduction both reads and overwrites."""
    kernels = [
        e for _, main in _programs(plan) for e in _instructions(main) if "kernel_kind=2" in e
    ]
    return {n for each in kernels for n in _names("input_args", each) & _names("output_args", each)}


def filled_with_booleans(plan):
    """The instructions that fill GPU memory with a boolean, which the runtime cannot parse."""
    return [
        src for _, main in _programs(plan) for src in re.findall(r'src="((?:true|false)b)"', main)
    ]


def matmul_dtypes(plan):
    """The dtypes in which the plan's matmul kernels write their results."""
    found = set()
    for tensors, main in _programs(plan):
        dtypes = dict(re.findall(r'name="([^"]*)" offset.*?type=(\w+)', tensors))
        matmuls = (each for each in _instructions(main) if each.startswith("fully_connected"))
        found |= {dtypes[name] for each in matmuls for name in _names("output", each)}
    return found
