"""A program that turns LLVM IR on its input into SPIR-V, or with `--text` into its assembly. It needs only llvmlite.

LLVM's back end for SPIR-V remembers the labels of every function that it has compiled, by the function's address.
From a process's second compile on, a module now and then has two labels with one number. So each gets a new process.
"""

import sys

import llvmlite.binding as llvm

_TRIPLE = "spirv64v1.2-unknown-unknown"  # the version of OpenCL 2.2, which Intel's drivers read


def main() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(_TRIPLE).create_target_machine(opt=0, codemodel="default")
    module = llvm.parse_assembly(sys.stdin.buffer.read().decode())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    # Only the constants are folded. The driver optimizes, and LLVM would make types that SPIR-V has not.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sccp_pass()
    passes.add_aggressive_dce_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    sys.stdout.buffer.write(
        machine.emit_assembly(module).encode() if "--text" in sys.argv else machine.emit_object(module)
    )


if __name__ == "__main__":
    main()
