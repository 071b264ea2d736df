"""Generates each operator's aclnn header and entry points from its OpDef, in the form that CANN gives them.

Usage: generate.py OPS.json OUTPUT_DIR ENTRY_FILE...
"""

from __future__ import annotations

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

ATTRIBUTE_TYPES = {"bool": "bool", "int": "int64_t", "float": "double"}
NOTICE = "// Generated from the OpDef by sim/opbuild/generate.py."


@dataclass(frozen=True)
class Tensor:
    name: str
    optional: bool
    types: list[int]
    formats: list[int]
    binary_types: list[int]


@dataclass(frozen=True)
class Operator:
    type: str
    inputs: list[Tensor]
    attributes: dict[str, str]
    outputs: list[Tensor]

    @property
    def kernel(self) -> str:
        return re.sub(r"(?<!^)(?=[A-Z])", "_", self.type).lower()

    def parameter(self, tensor: Tensor) -> str:
        if any(tensor is output for output in self.outputs):
            return camel_case(tensor.name) + ("Ref" if self.in_place(tensor) else "Out")
        return camel_case(tensor.name) + ("Ref" if self.in_place(tensor) else "") + "Optional" * tensor.optional

    def in_place(self, tensor: Tensor) -> bool:
        return all(tensor.name in {other.name for other in side} for side in (self.inputs, self.outputs))


def camel_case(name: str) -> str:
    return re.sub(r"_(.)", lambda match: match[1].upper(), name)


def read_operators(path: Path) -> list[Operator]:
    operators = [
        Operator(
            entry["type"],
            [Tensor(**tensor) for tensor in entry["inputs"]],
            {attribute["name"]: attribute["type"] for attribute in entry["attributes"]},
            [Tensor(**tensor) for tensor in entry["outputs"]],
        )
        for entry in json.loads(path.read_text())
    ]
    for op in operators:
        if not op.type.startswith("Mindspeed"):
            sys.exit(f"{op.type}: an op type starts with Mindspeed, so that it cannot share a name with CANN's")
        if len({len(column) for tensor in op.inputs + op.outputs for column in (tensor.types, tensor.formats)}) != 1:
            sys.exit(f"{op.type}: every tensor needs one type and one format for each combination")
        if any(len(set(tensor.binary_types)) != 1 for tensor in op.inputs + op.outputs):
            sys.exit(f"{op.type}: one binary serves every combination, so map them to one with DataTypeForBinQuery")
        if any(tensor.optional for tensor in op.outputs):
            sys.exit(f"{op.type}: outputs are required; pass an empty tensor for one that is not wanted")
    return operators


def signatures(op: Operator) -> tuple[str, str]:
    parameters = [f"{'' if op.in_place(t) else 'const '}aclTensor* {op.parameter(t)}" for t in op.inputs]
    parameters += [f"{ATTRIBUTE_TYPES[kind]} {camel_case(name)}" for name, kind in op.attributes.items()]
    parameters += [f"const aclTensor* {op.parameter(t)}" for t in op.outputs if not op.in_place(t)]
    parameters += ["uint64_t* workspaceSize", "aclOpExecutor** executor"]
    return (
        f"aclnnStatus aclnn{op.type}GetWorkspaceSize({', '.join(parameters)})",
        f"aclnnStatus aclnn{op.type}(void* workspace, uint64_t workspaceSize, aclOpExecutor* executor, "
        "aclrtStream stream)",
    )


def header(op: Operator) -> str:
    declarations = [f'extern "C" __attribute__((visibility("default"))) {line};' for line in signatures(op)]
    return "\n".join([NOTICE, "#pragma once", '#include "aclnn/acl_meta.h"', *declarations, ""])


def entry_points(op: Operator, entry_file: Path) -> str:
    arguments = ", ".join(f"arguments[{i}]" for i in range(len(op.inputs) + len(op.outputs) + 2))
    inputs, outputs = (", ".join(map(op.parameter, side)) for side in (op.inputs, op.outputs))
    attributes = ", ".join(
        f"static_cast<float>({camel_case(name)})" if kind == "float" else camel_case(name)
        for name, kind in op.attributes.items()
    )
    prepare, execute = signatures(op)
    lines = [
        NOTICE,
        f'#include "aclnn_{op.kernel}.h"',
        '#include "sim/executor.h"',
        f'#include "{entry_file.as_posix()}"',
        f"static void Entry(uint8_t* const* arguments) {{ {op.kernel}({arguments}); }}",
        f"{prepare} {{",
        "    using namespace mindspeed_sim;",
        f'    static const Operator op{{"{op.type}", OpRegistry().at("{op.type}"), Entry}};',
        f"    return Prepare(op, {{{inputs}}}, {{{attributes}}}, {{{outputs}}}, workspaceSize, executor);",
        "}",
        f"{execute} {{ return mindspeed_sim::Execute(workspace, workspaceSize, executor, stream); }}",
        "",
    ]
    return "\n".join(lines)


def write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def main(ops_file: Path, output_dir: Path, *entry_files: Path) -> None:
    operators = read_operators(ops_file)
    entries = {f"mindspeed_{path.stem}": path for path in entry_files}
    unpaired = {op.kernel for op in operators} ^ set(entries)
    if unpaired:
        sys.exit(
            f"each OpDef needs a listed entry file with its name in snake case; unpaired: {', '.join(sorted(unpaired))}"
        )
    for op in operators:
        write_if_changed(output_dir / f"aclnn_{op.kernel}.h", header(op))
        write_if_changed(output_dir / f"aclnn_{op.kernel}.cpp", entry_points(op, entries[op.kernel]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
