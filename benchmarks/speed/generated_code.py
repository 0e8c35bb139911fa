"""Finds the loads and stores in the kernels that Inductor generates, in C++ or in Triton."""

import math
import re
from typing import NamedTuple

_KERNEL = re.compile(r"^(\w+) = async_compile\.\w+\(.*?'''(.*?)'''", re.MULTILINE | re.DOTALL)
_CPP_LOOP = re.compile(r"for\s*\(int64_t (x\d+)=(.*?); \1<(.*?); ")
_CPP_POINTER = re.compile(r"\b((?:in_|out_|in_out_)ptr\d+|local_buffer_data_\d+)(\[| \+ )")
_CPP_ALIAS = re.compile(r"auto (\w+_ptr\d+) = (in_out_ptr\d+);")
_CPP_BUFFER = re.compile(r"([\w:]+)\* (local_buffer_data_\d+) =")
_CPP_SIZES = {"double": 8, "int64_t": 8, "at::BFloat16": 2, "at::Half": 2, "bool": 1}
_TRITON_ACCESS = re.compile(r"tl\.(load|store|atomic_add)\((\w+) \+ ")
_TRITON_AXIS = re.compile(r"\b([xyz]|r\d_)(?:\d+|index)\b")


class Access(NamedTuple):
    """One load or store in a kernel's source."""

    tensor: object
    """The argument that it touches, or None for a buffer of the kernel's own."""
    elements: int
    """The number of elements, over all the loops that its index depends on."""
    element_size: int


def kernels_in(module_source):
    """Each kernel's source, by its name."""
    return dict(_KERNEL.findall(module_source))


def accesses(kernel_source, arguments):
    if "@triton.jit" in kernel_source:
        return list(_triton_accesses(kernel_source, arguments))
    return list(_cpp_accesses(kernel_source, arguments))


def _triton_accesses(source, arguments):
    """A kernel's loop covers a whole axis, and each loop has loads of its own."""
    parameters, body = re.search(r"def triton_\w*\((.*?)\):(.*)", source, re.DOTALL).groups()
    names = [each.split(":")[0].strip() for each in parameters.split(",")]
    given = dict(zip(names, arguments, strict=False))  # the blocks' sizes are not passed
    if re.search("make_block_ptr|tensor_descriptor", body):
        raise ValueError("block pointers are not understood. Use Inductor's default settings.")
    for found in _TRITON_ACCESS.finditer(body):
        tensor, index = given[found[2]], _bracketed(body, found.end())
        elements = math.prod(given[f"{axis}numel"] for axis in set(_TRITON_AXIS.findall(index)))
        yield Access(tensor, elements, tensor.element_size())


def _cpp_accesses(source, arguments):
    parameters, body = re.search(r"kernel\((.*?)\)(.*)", source, re.DOTALL).groups()
    given = dict(zip([each.split()[-1] for each in parameters.split(",")], arguments, strict=True))
    given |= {alias: given[name] for alias, name in _CPP_ALIAS.findall(body)}
    buffers = {name: _CPP_SIZES.get(kind, 4) for kind, name in _CPP_BUFFER.findall(body)}
    seen = set()
    for line, loops in _lines_in_loops(body, given):
        for found in _CPP_POINTER.finditer(line):
            name, index = found[1], _bracketed(line, found.end(), opened=found[2] == "[")
            is_store = line.strip().startswith(name) or ".store(" in line[: found.start()]
            # A vectorised loop has a second branch for its tail, which is no second pass.
            key = tuple(loops), name, is_store, frozenset(re.findall(r"x\d+", index))
            if key in seen:
                continue
            seen.add(key)
            if name in buffers:  # reused for each row
                yield Access(None, math.prod(loop.extent for loop in loops), buffers[name])
            else:
                elements = math.prod(loop.extent for loop in loops if loop.variable in key[-1])
                yield Access(given[name], elements, given[name].element_size())


class _Loop(NamedTuple):
    line_number: int
    indent: int
    variable: str
    extent: int


def _lines_in_loops(body, given):
    """Each line, with the loops that it is in. Inductor indents its code."""
    loops = []
    for number, line in enumerate(body.splitlines()):
        if line.strip() in ("", "{"):
            continue
        indent = len(line) - len(line.lstrip())
        loops = [loop for loop in loops if loop.indent < indent]
        if found := _CPP_LOOP.search(line):
            extent = _evaluate(found[3], given) - _evaluate(found[2], given)
            loops.append(_Loop(number, indent, found[1], extent))
        else:
            yield line, loops


def _evaluate(expression, given):
    """A loop's bound: arithmetic on constants and the kernel's sizes."""
    expression = re.sub(r"static_cast<\w+>|c10::|std::|(?<=\d)L+", "", expression)
    functions = {"div_floor_integer": lambda a, b: a // b, "min": min, "max": max}
    return eval(expression, {"__builtins__": functions}, given)


def _bracketed(text, start, opened=False):
    """The text from `start` until the first bracket closes, or the already `opened` one does."""
    depth = 1 if opened else 0
    for at in range(start, len(text)):
        if text[at] in "([":
            depth += 1
        elif text[at] in ")]":
            depth -= 1
            if depth <= 0:
                return text[start:at]
    return text[start:]
